// Builds elements, and formats values. Text only ever becomes a text node, so nothing in the corpus can run.

export const byId = (id) => document.getElementById(id);

/** Returns an HTML element. An attribute such as `onclick` adds a listener. Children that are null or false are skipped. */
export function html(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

/** Returns an SVG element, as `html` does. */
export function svg(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isGiven(value)) element.setAttribute(name, value);
  }
  fill(element, ...children);
  return element;
}

/** Replaces an element's children. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isGiven));
}

const isGiven = (value) => value !== null && value !== undefined && value !== false;

/** Returns a labelled menu. `options` are pairs of a value and its text. */
export function menu(label, options, chosen, choose) {
  const items = options.map(([value, text]) => html("option", { value, selected: `${value}` === `${chosen}` }, text));
  return html("label", {}, label, html("select", { onchange: (event) => choose(event.target.value) }, items));
}

/** Runs `change`, which rebuilds `container`, and gives the keyboard's focus back to the same control. */
export function keepingFocus(container, change) {
  const controls = () => [...container.querySelectorAll("a, button, input, select")];
  const place = controls().indexOf(document.activeElement);
  change();
  controls()[place]?.focus({ preventScroll: true });
}

/** Returns buttons that step through pages, which are counted from 1. Returns null if there is only one. */
export function pager(page, pages, turnTo) {
  if (pages < 2) return null;
  const button = (text, to) => html("button", { disabled: to < 1 || to > pages, onclick: () => turnTo(to) }, text);
  const status = `Page ${count(page)} of ${count(pages)}`;
  return html("div", { class: "pager" }, button("Previous", page - 1), status, button("Next", page + 1));
}

export const note = (...children) => html("p", { class: "note" }, children);
export const swatch = (colour) => html("span", { class: "swatch", style: `background: ${colour}` });
export const chip = (token) => html("code", {}, shownAlone(token));

/** Makes line ends visible, and replaces control characters, which an SVG file cannot hold. */
export const visible = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "→").replace(/[\p{Cc}\uFFFE\uFFFF]/gu, "�");
export const shownAlone = (token) => visible(token).trim() || "␣";
export const count = (number) => number.toLocaleString("en");
export const counted = (number, noun, plural = `${noun}s`) => `${count(number)} ${number === 1 ? noun : plural}`;
export const significant = (number, digits = 3) => number.toLocaleString("en", { maximumSignificantDigits: digits });
/** Returns a share as a percentage. Only all is 100%. */
export const percent = (share) => (share >= 0.995 && share < 1 ? "over 99%" : `${significant(100 * share, 2)}%`);
export const clamp = (number, least, most) => Math.min(Math.max(number, least), most);
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
