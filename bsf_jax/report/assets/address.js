// The address holds the whole view, as in #blocks&search=war&block=12. Controls change it, and the page follows it.

const listeners = [];

/** Returns the view: its `tab`, and each of its settings as a string. */
export function view() {
  const entries = [...new URLSearchParams(location.hash.slice(1))];
  const settings = Object.fromEntries(entries.filter(([, value]) => value !== ""));
  const named = entries.find(([name, value]) => !value && document.getElementById(`${name}-tab`));
  const implied = "block" in settings || "search" in settings ? "blocks" : "overview";
  return { ...settings, tab: named?.[0] ?? implied };
}

/** Returns a setting as a list of numbers, or `fallback` unless it has as many numbers as that. */
export function numbers(name, fallback) {
  const given = view()[name]?.split(",").map(Number);
  return given?.length === fallback.length && given.every(Number.isFinite) ? given : fallback;
}

/** Returns the address of this view with some settings changed. A setting of null is removed. */
export function address(changes) {
  const { tab, ...settings } = { ...view(), ...changes };
  const given = Object.entries(settings).filter(([, value]) => value !== null && value !== "");
  const pairs = given.map(([name, value]) => `&${encodeURIComponent(name)}=${encodeURIComponent(value)}`);
  return `#${tab}${pairs.join("").replaceAll("%2C", ",")}`;
}

/** The settings that belong to one block, and are dropped when another opens. */
export const NO_BLOCK = { block: null, point: null, axes: null, turn: null, lengths: null };

/** Returns those settings as one string, by which to tell whether the block's page must be built again. */
export const blockSettings = () => JSON.stringify(Object.keys(NO_BLOCK).map((name) => view()[name]));

/** Returns the changes that open a block. */
export const opening = (block) => ({ ...NO_BLOCK, tab: "blocks", block });

/** Changes the view, as a step that Back undoes. */
export function go(changes) {
  location.hash = address(changes);
}

/** Changes the view, with no step in the history. */
export function adjust(changes) {
  record(changes);
  listeners.forEach((listener) => listener());
}

/** Writes into the address what the page already shows. */
export function record(changes) {
  history.replaceState(null, "", address(changes));
}

/** Calls `listener` whenever the view changes. */
export function onChange(listener) {
  listeners.push(listener);
  addEventListener("hashchange", listener);
}
