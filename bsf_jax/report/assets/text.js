// Text in figures.

import { svg } from "dom.js";

export const FONT = "Helvetica, Arial, sans-serif";
const ruler = document.createElement("canvas").getContext("2d");

/** Returns SVG text. */
export function text(x, y, content, attributes = {}) {
  return svg("text", { x: x.toFixed(1), y: y.toFixed(1), class: "ink", fill: "#1d2433", ...attributes }, content);
}

/** Returns SVG text that is small and grey, for keys and axes. */
export function smallText(x, y, content, anchor = "start") {
  return text(x, y, content, { class: "quiet", fill: "#5b6577", "font-size": 11, "text-anchor": anchor });
}

/** Returns the width of some text, in pixels. */
export function widthOf(content, size, weight = 400) {
  ruler.font = `${weight} ${size}px ${FONT}`;
  return ruler.measureText(content).width;
}

/** Breaks text at its spaces into lines that fit a width. */
export function wrapped(content, width, size, weight = 400) {
  const lines = [];
  for (const word of content.split(" ").filter(Boolean)) {
    const longer = `${lines.at(-1)} ${word}`;
    if (lines.length && widthOf(longer, size, weight) <= width) lines[lines.length - 1] = longer;
    else lines.push(word);
  }
  return lines;
}
