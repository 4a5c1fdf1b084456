// The list of blocks, with its controls. It shows one `page` of the selection at a time.

import { NO_BLOCK, address, go } from "address.js";
import { byId, clamp, count, counted, fill, html, keepingFocus, menu, pager, shownAlone } from "dom.js";
import { blockLink, entry } from "entries.js";
import { blockNamed } from "search.js";
import { FILTERS, formatted } from "selection.js";

const PER_PAGE = 100;

/** Shows a selection, from the top. */
export function showList(view, selection) {
  const pages = Math.ceil(selection.blocks.length / PER_PAGE);
  const page = clamp(Math.floor(Number(view.page)) || 1, 1, pages);
  const blocks = selection.blocks.slice((page - 1) * PER_PAGE, page * PER_PAGE);
  const entries = blocks.map((block) => entry(block, valueOf(block, selection), { "data-result-block": block }));
  keepingFocus(byId("sorting"), () => fill(byId("sorting"), sorting(view, selection)));
  keepingFocus(byId("filters"), () => fill(byId("filters"), filters(view, selection)));
  keepingFocus(byId("pages"), () => fill(byId("pages"), pager(page, pages, (to) => go({ page: to }))));
  if (["least", "most", ...Object.keys(FILTERS)].some((key) => key in view)) byId("filters").parentElement.open = true;
  fill(byId("found"), summary(view, selection));
  fill(byId("results"), entries);
  byId("results").scrollTop = 0;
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
  return hit.reason ? `by ${hit.reason}` : [html("b", {}, text), ` · ${hit.percent || "<1"}%`];
}

function sorting(view, { measures, sort }) {
  const options = Object.entries(measures).map(([key, measure]) => [key, measure.name]);
  const orders = [["", "highest first"], ["rising", "lowest first"]];
  return [
    menu("Sort by", options, sort, (key) => go({ sort: key, least: null, most: null, page: null })),
    menu("Order", orders, view.order ?? "", (order) => go({ order, page: null })),
  ];
}

function filters(view, { measures, sort }) {
  const menus = Object.entries(FILTERS).map(([key, { name, options }]) =>
    menu(name, [["", "any"], ...options], view[key] ?? "", (choice) => go({ [key]: choice, page: null })),
  );
  const limit = (key, label) => {
    const onchange = (event) => go({ [key]: event.target.value, sort, page: null });
    return html("label", {}, label, html("input", { type: "number", step: "any", value: view[key] ?? "", onchange }));
  };
  return [menus, limit("least", `Least ${measures[sort].name}`), limit("most", `Most ${measures[sort].name}`)];
}

function summary(view, { blocks, measures, sort, found }) {
  const size = html("b", {}, counted(blocks.length, "block"));
  const meaning = blocks.length > 0 && html("p", { class: "meaning" }, measures[sort].meaning);
  if (!found) return [html("p", {}, size), meaning];
  const { word, similar } = found;
  const query = `“${view.search.trim()}”`;
  let about = `. ${query} is not a word of the encoded text.`;
  if (word) {
    const cut = word.listed < word.total ? `, the strongest of ${count(word.total)}` : "";
    about = `${cut}. ${query} occurs ${counted(word.uses, "time")}.`;
  }
  const named = blockNamed(view.search);
  const links = similar.map((other) => html("a", { href: address({ ...NO_BLOCK, search: other, page: null }) }, shownAlone(other)));
  if (named !== null) links.unshift(blockLink(named, {}, `block ${named}`));
  return [html("p", {}, size, about), links.length > 0 && html("p", { class: "also" }, "See also: ", links), meaning];
}
