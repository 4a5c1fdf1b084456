// A block's line, wherever blocks are listed.

import { address, go, opening } from "address.js";
import { categoryColour } from "colours.js";
import { index, shapesOf } from "data.js";
import { chip, html, swatch } from "dom.js";

/** Returns a link that opens a block, and keeps the rest of the view as it is when the link is followed. */
export function blockLink(block, attributes, ...children) {
  function onclick(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(opening(block));
  }
  return html("a", { href: address(opening(block)), onclick, ...attributes }, children);
}

/** Returns a block's line: its number, its description or its main tokens, and `value` at the right. */
export function entry(block, value, attributes = {}) {
  const shape = shapesOf.get(block)?.find((each) => each.shape !== "clusters");
  const description = index.descriptions[block]?.text;
  const tokens = index.uses[block] ? index.tokens[block].map(chip) : html("i", {}, index.sizes[block] ? "dead" : "empty");
  return blockLink(
    block,
    { class: "entry", ...attributes },
    html("b", {}, swatch(categoryColour(index.regionOf[block])), `${block}`),
    html("span", { class: "about" }, shape && html("em", {}, shape.family ?? shape.shape), tokens, description && html("small", {}, description)),
    html("span", { class: "value" }, value),
  );
}
