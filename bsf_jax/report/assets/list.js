// The list of blocks, with its controls. Its settings: `search`, `sort`, `order`, `page`, `least`, `most` and the filters.

import { dropping, go, searchLink, view } from "address.js";
import { menu, pager, setter, showSettings } from "controls.js";
import { index, isImages } from "data.js";
import { byId, count, counted, fill, html, shownAlone } from "dom.js";
import { entry } from "entries.js";
import { queryFor, search } from "search.js";
import { FILTERS, MEASURES, formatted, select } from "selection.js";

const narrow = setter(["page", "camera"]); // the map's camera is dropped, so that the map can follow
const byMatch = new Option("By match with the query", "match");
const sortMenu = menu("sort", "Sort by", Object.entries(MEASURES).map(([key, { name }]) => [key, `By ${name}`]), setter(["least", "most", "page"]));
const orderMenu = menu("order", "Order", [["", "highest first"], ["rising", "lowest first"]], setter(["page"]));
const filters = Object.entries(FILTERS).map(([key, { name, options }]) => {
  return menu(key, name, [["", "any"], ...options].map(([value, text]) => [value, `${name}: ${text}`]), narrow);
});
const limits = ["least", "most"].map((name) => html("input", { name, type: "number", step: "any", onchange: narrow }));
const narrowing = [...filters, ...limits];
const toggle = html("button", { "aria-controls": "filters", "aria-expanded": "false", onclick: () => showFilters(byId("filters").hidden) });
const pages = pager("page", 100);
fill(byId("sorting"), sortMenu, orderMenu, toggle);
fill(byId("filters"), filters, limits.map((limit) => html("label", {}, html("span", {}), limit)));
byId("listed").append(pages.element);
let shown = {};

function showFilters(isOpen) {
  byId("filters").hidden = !isOpen;
  toggle.ariaExpanded = isOpen;
}

const listSettings = () => JSON.stringify(["search", "sort", "order", "page", ...narrowing.map((each) => each.name)].map((name) => view()[name]));

/** Shows the list from its top, unless its settings are as they were. Returns its selection, for the map. */
export async function showList(isOvertaken) {
  if (listSettings() === shown.settings) return shown.selection;
  const found = await search(view().search ?? "");
  if (isOvertaken()) return null;
  if (found) sortMenu.prepend(byMatch);
  else byMatch.remove();
  showSettings(sortMenu, orderMenu, ...narrowing);
  const selection = select(found, sortMenu.value);
  const inForce = narrowing.filter((control) => control.name in view()).length;
  toggle.textContent = inForce ? `Filters (${inForce})` : "Filters";
  if (inForce) showFilters(true);
  limits[0].previousSibling.textContent = `Least ${selection.measure.name}`;
  limits[1].previousSibling.textContent = `Most ${selection.measure.name}`;

  fill(byId("found"), summary(selection, found));
  const line = (block) => entry(block, formatted(selection.measure, block), { "data-result-block": block });
  fill(byId("results"), pages.pageOf(selection.blocks).map(line));
  byId("listed").scrollTop = 0;
  shown = { settings: listSettings(), selection };
  return selection;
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

/** Says what the list holds. Every count is taken from the selection itself. */
function summary({ blocks, hidden, measure }, found) {
  const empty = blocks.filter((block) => !index.sizes[block]).length;
  const size = [html("b", {}, counted(blocks.length, "block")), empty > 0 && ` (${count(empty)} empty)`];
  const clear = () => go(dropping([...narrowing.map((control) => control.name), "page", "camera"]));
  const filtered = hidden > 0 && [` Filters hide ${count(hidden)}. `, html("button", { class: "plain", onclick: clear }, "Clear them")];
  const links = found?.similar.map((other) => searchLink(queryFor(other), {}, shownAlone(other))) ?? [];
  return [
    html("p", {}, size, found ? aboutSearch(blocks, found) : ".", filtered),
    links.length > 0 && html("p", { class: "also" }, "See also: ", links),
    blocks.length > 0 && html("p", { class: "meaning" }, measure.meaning),
  ];
}

function aboutSearch(blocks, { hits, named, word }) {
  const { firing = [], ...others } = Object.groupBy(blocks, (block) => hits.get(block).reason ?? "firing");
  const parts = Object.entries(others).map(([reason, found]) => `${count(found.length)} by ${reason}`);
  if (word) {
    const best = firing.length === word.kept ? "the best " : "";
    const which = firing.length < word.total ? `${best}${count(firing.length)} of the ${count(word.total)}` : `all ${count(firing.length)}`;
    const occurs = isImages ? `has ${counted(word.uses, "patch", "patches")}` : `occurs ${counted(word.uses, "time")}`;
    parts.unshift(`${which} that fire on “${word.text}”, which ${occurs}`);
  }
  const sentence = parts.length ? `: ${parts.join("; ")}.` : ".";
  if (word?.isWhole || named !== null) return sentence;
  const query = `“${view().search.trim()}”`;
  if (isImages) return `${sentence} No folder is called ${query}.`;
  return `${sentence} ${query} is not in the index, which holds tokens and words${index.hasPassages ? ", and common phrases of two words" : ""}.`;
}
