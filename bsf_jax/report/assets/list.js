// The list of blocks, with its controls. It shows one `page` of the selection at a time.
//
// The controls are built once, and then only told what to show, so they keep the focus and whatever is being typed.

import { go, searchLink } from "address.js";
import { index, isImages } from "data.js";
import { byId, count, counted, fill, html, keepingFocus, pager, shownAlone } from "dom.js";
import { entry } from "entries.js";
import { queryFor } from "search.js";
import { FILTERS, NARROWING, PER_PAGE, formatted } from "selection.js";

const REASONS = ["number", "description", "main words", "domain"];
let sortInForce = null;

/** Narrows the list. The map's camera is dropped, so that the map can follow. */
const narrow = (changes) => go({ ...changes, page: null, camera: null });

const sortMenu = html("select", { "aria-label": "Sort by", onchange: () => go({ sort: sortMenu.value, least: null, most: null, page: null }) });
const orderMenu = html("select", { "aria-label": "Order", onchange: () => go({ order: orderMenu.value, page: null }) });
const toggle = html("button", { "aria-controls": "filters", onclick: () => showFilters(byId("filters").hidden) });
const fields = {};
for (const [key, { name, options }] of Object.entries(FILTERS)) {
  fields[key] = html("select", { "aria-label": name, onchange: (event) => narrow({ [key]: event.target.value }) });
  fill(fields[key], optionsOf([["", "any"], ...options].map(([value, text]) => [value, `${name}: ${text}`])));
}
const limitNames = { least: html("span", {}), most: html("span", {}) };
for (const key of ["least", "most"]) {
  fields[key] = html("input", { type: "number", step: "any", onchange: (event) => narrow({ [key]: event.target.value, sort: sortInForce }) });
}
fill(orderMenu, optionsOf([["", "highest first"], ["rising", "lowest first"]]));
fill(byId("sorting"), sortMenu, orderMenu, toggle);
fill(byId("filters"), Object.entries(fields).map(([key, field]) => (key in limitNames ? html("label", {}, limitNames[key], field) : field)));
showFilters(false);

function optionsOf(pairs) {
  return pairs.map(([value, text]) => html("option", { value }, text));
}

function showFilters(isOpen) {
  byId("filters").hidden = !isOpen;
  toggle.ariaExpanded = isOpen;
}

/** Shows a selection, from the top. */
export function showList(selection) {
  const { page, pages } = selection;
  const blocks = selection.blocks.slice((page - 1) * PER_PAGE, page * PER_PAGE);
  showControls(selection);
  keepingFocus(byId("pages"), () => fill(byId("pages"), pager(page, pages, (to) => go({ page: to }))));
  fill(byId("found"), summary(selection));
  fill(byId("results"), blocks.map((block) => entry(block, valueOf(block, selection), { "data-result-block": block })));
  byId("listed").scrollTop = 0;
}

function showControls({ settings, measures, sort }) {
  sortInForce = sort;
  fill(sortMenu, optionsOf(Object.entries(measures).map(([key, { name }]) => [key, `By ${name}`])));
  sortMenu.value = sort;
  orderMenu.value = settings.order ?? "";
  for (const [key, field] of Object.entries(fields)) {
    const setting = settings[key] ?? "";
    const isBeingTyped = field === document.activeElement && field.dataset.setting === setting;
    if (!isBeingTyped) field.value = setting;
    field.dataset.setting = setting;
  }
  limitNames.least.textContent = `Least ${measures[sort].name}`;
  limitNames.most.textContent = `Most ${measures[sort].name}`;
  const inForce = NARROWING.filter((key) => settings[key] !== null).length;
  toggle.textContent = inForce ? `Filters (${inForce})` : "Filters";
  if (inForce) showFilters(true);
}

/** Marks the open block. Tab reaches only its line, and the arrow keys reach the others. */
export function markInList(block) {
  const entries = [...byId("results").children];
  const open = entries.find((line) => line.dataset.resultBlock === `${block}`);
  for (const line of entries) {
    line.ariaCurrent = line === open ? "true" : null;
    line.tabIndex = line === (open ?? entries[0]) ? 0 : -1;
  }
}

byId("results").onkeydown = (event) => {
  const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.focus();
};

function valueOf(block, { measures, sort, found }) {
  const text = formatted(measures[sort], block);
  if (sort !== "strength") return text;
  const hit = found.hits.get(block);
  return hit.reason ? `by ${hit.reason}` : [html("b", {}, text), ` · ${hit.percent}%`];
}

/** Says what the list holds. Every count is taken from the selection itself. */
function summary(selection) {
  const { blocks, hidden, measures, sort, found } = selection;
  const empty = blocks.filter((block) => !index.sizes[block]).length;
  const size = [html("b", {}, counted(blocks.length, "block")), empty > 0 && ` (${count(empty)} empty)`];
  const clear = () => narrow(Object.fromEntries(NARROWING.map((key) => [key, null])));
  const filtered = hidden > 0 && [` Filters hide ${count(hidden)}. `, html("button", { class: "plain", onclick: clear }, "Clear them")];
  const links = found?.similar.map((other) => searchLink(queryFor(other), {}, shownAlone(other))) ?? [];
  return [
    html("p", {}, size, found ? aboutSearch(selection) : ".", filtered),
    links.length > 0 && html("p", { class: "also" }, "See also: ", links),
    blocks.length > 0 && html("p", { class: "meaning" }, measures[sort].meaning),
  ];
}

function aboutSearch({ blocks, found: { hits, named, word }, settings }) {
  const byReason = Map.groupBy(blocks, (block) => hits.get(block).reason ?? "firing");
  const parts = REASONS.filter((reason) => byReason.has(reason)).map((reason) => `${count(byReason.get(reason).length)} by ${reason}`);
  const firing = byReason.get("firing")?.length ?? 0;
  if (word) {
    const which = firing === word.kept ? "the strongest " : "";
    const ofTotal = firing < word.total ? `${which}${count(firing)} of the ${count(word.total)}` : `all ${count(firing)}`;
    const occurs = isImages ? `has ${counted(word.uses, "patch", "patches")}` : `occurs ${counted(word.uses, "time")}`;
    parts.unshift(`${ofTotal} that fire on “${word.text}”, which ${occurs}`);
  }
  const sentence = parts.length ? `: ${parts.join("; ")}.` : ".";
  if (word?.isWhole || named !== null) return sentence;
  const query = `“${settings.search.trim()}”`;
  if (isImages) return `${sentence} No folder is called ${query}.`;
  const phrases = index.hasPassages ? `, and common phrases of two words` : "";
  return `${sentence} ${query} is not in the index, which holds tokens and words${phrases}.`;
}
