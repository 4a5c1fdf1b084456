// The address holds the whole view, as in #blocks&search=war&block=12. Links and controls change it, and the page follows.

import { html } from "dom.js";

const OF_ONE_BLOCK = ["point", "axes", "turn", "lengths"];
const OF_THE_MAP = ["map", "colour"];
let previewed = {};

function parsed(hash) {
  const entries = [...new URLSearchParams(hash.slice(1))];
  const settings = Object.fromEntries(entries.filter(([, value]) => value !== ""));
  const named = entries.find(([name, value]) => !value && document.getElementById(`${name}-tab`));
  const implied = "block" in settings || "search" in settings ? "blocks" : "overview";
  return { ...settings, tab: named?.[0] ?? implied };
}

/** Returns the address of a view. A setting that is null or empty is left out. */
function address({ tab, ...settings }) {
  const given = Object.entries(settings).filter(([, value]) => value !== null && value !== "");
  const pairs = given.map(([name, value]) => `&${encodeURIComponent(name)}=${encodeURIComponent(value)}`);
  return `#${tab}${pairs.join("").replaceAll("%2C", ",")}`;
}

/** Returns the view: its `tab`, and each of its settings. */
export const view = () => ({ ...parsed(location.hash), ...previewed });

/** Returns a setting as a list of numbers, or `fallback` unless it has as many numbers as that. */
export function numbers(name, fallback) {
  const given = view()[name]?.toString().split(",").map(Number);
  return given?.length === fallback.length && given.every(Number.isFinite) ? given : fallback;
}

/** Returns the changes that drop some settings. */
export const dropping = (names) => Object.fromEntries(names.map((name) => [name, null]));

/** Returns the changes that open a block. */
export const opening = (block) => ({ ...dropping(OF_ONE_BLOCK), tab: "blocks", block });

/** Returns the changes that start a search. It keeps only how the map looks, so that no filter hides a result. */
export const searching = (search) => ({ ...dropping(Object.keys(view()).filter((name) => !OF_THE_MAP.includes(name))), tab: "blocks", search });

/** Changes the view, as a step that Back undoes. The page follows. */
export const go = (changes) => (location.hash = address({ ...view(), ...changes }));

/** Changes the view, with no step in the history. The caller shows the change. */
export function record(changes = {}) {
  const changed = address({ ...view(), ...changes });
  previewed = {};
  if (changed !== location.hash) history.replaceState(history.state, "", changed);
}

/** Changes the view during a drag. Browsers limit how often the address may change, so it waits for `record`. */
export const preview = (changes) => Object.assign(previewed, changes);

export const blockLink = (block, attributes, ...children) => html("a", { ...attributes, href: address({ tab: "blocks", block }) }, children);
export const searchLink = (search, attributes, ...children) => html("a", { ...attributes, href: address({ tab: "blocks", search }) }, children);

// A link to a tab, a block or a search starts from the view as it is when the link is followed. Any other names a whole view.
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const { tab, block, search, ...others } = parsed(link.hash);
  if (Object.keys(others).length) return;
  event.preventDefault();
  if (search) go(searching(search));
  else go(block ? opening(block) : { tab });
});
