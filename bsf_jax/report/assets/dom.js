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

export const note = (...children) => html("p", { class: "note" }, children);
export const section = (title, ...children) => html("section", {}, html("h3", {}, title), children);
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
