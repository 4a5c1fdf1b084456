// The address holds the whole view, as in #blocks&search=war&block=12. Controls change it, and the page follows it.

import { html } from "dom.js";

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

/** Returns the address of a view. A setting of null is left out. */
function address({ tab, ...settings }) {
  const given = Object.entries(settings).filter(([, value]) => value !== null && value !== "");
  const pairs = given.map(([name, value]) => `&${encodeURIComponent(name)}=${encodeURIComponent(value)}`);
  return `#${tab}${pairs.join("").replaceAll("%2C", ",")}`;
}

/** The settings that belong to one block, and are dropped when another opens. */
const NO_BLOCK = { block: null, point: null, axes: null, turn: null, lengths: null };

/** Returns what a block's page depends on as one string, by which to tell whether it must be built again. */
export const blockSettings = () => JSON.stringify([...Object.keys(NO_BLOCK), "search"].map((name) => view()[name]));

/** Returns the changes that open a block. */
export const opening = (block) => ({ ...NO_BLOCK, tab: "blocks", block });

/** Returns the changes that start a search. It drops every setting but how the map looks, so no filter hides a result. */
export function searching(search) {
  const dropped = Object.keys(view()).filter((name) => !["map", "colour"].includes(name));
  return { ...Object.fromEntries(dropped.map((name) => [name, null])), tab: "blocks", search };
}

/** Changes the view, as a step that Back undoes. */
export function go(changes) {
  location.hash = address({ ...view(), ...changes });
}

/** Changes the view, with no step in the history. */
export function adjust(changes) {
  record(changes);
  listeners.forEach((listener) => listener());
}

/** Writes into the address what the page already shows. */
export function record(changes) {
  const changed = address({ ...view(), ...changes });
  if (changed !== location.hash) history.replaceState(history.state, "", changed);
}

/** Calls `listener` whenever the view changes. */
export function onChange(listener) {
  listeners.push(listener);
  addEventListener("hashchange", listener);
}

/**
 * Makes a link change the view as it is when the link is followed. `changes()` returns the changes.
 * Its own address holds only those, so it cannot bring back a setting that was in force when it was made.
 */
export function leadTo(anchor, changes) {
  anchor.href = address(changes());
  anchor.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes());
  };
  return anchor;
}

/** Returns a link to a tab. */
export const tabLink = (tab, ...children) => leadTo(html("a", {}, children), () => ({ tab }));

/** Returns a link that starts a search. */
export const searchLink = (query, attributes, ...children) => leadTo(html("a", attributes, children), () => searching(query));

/** Returns a link that opens a block. */
export const blockLink = (block, attributes, ...children) => leadTo(html("a", attributes, children), () => opening(block));
