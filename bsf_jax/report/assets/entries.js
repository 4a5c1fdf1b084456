// A block's line, wherever blocks are listed.

import { blockLink } from "address.js";
import { domainColour, regionColour } from "colours.js";
import { index, shapesOf } from "data.js";
import { chip, html } from "dom.js";

/** Returns a block's line: its number, its main tokens, any description, and `value` at the right. */
export function entry(block, value, attributes = {}) {
  const shape = shapesOf.get(block)?.find((each) => each.shape !== "clusters");
  const tag = shape && `${shape.blocks.length > 1 ? "part of " : ""}${shape.family ?? shape.shape}`;
  const description = !index.areWordLists && index.descriptions[block]?.text;
  const tokens = index.uses[block] ? index.tokens[block].map(chip) : html("i", {}, index.sizes[block] ? "dead" : "empty");
  return blockLink(
    block,
    { class: "entry", ...attributes },
    html("b", {}, mapDot(block), `${block}`),
    html("span", { class: "about" }, tag && html("em", {}, tag), tokens, description && html("small", {}, description)),
    html("span", { class: "value" }, value),
  );
}

/** Returns a block's dot on the map. It has both colours, and page.css shows the one that the map does. */
function mapDot(block) {
  const region = index.regionOf[block];
  if (region < 0) return html("span", { class: "swatch" });
  const domain = index.domainOf[block];
  const title = `On the map: ${index.regions[region].name}${domain < 0 ? "" : `. Domain: ${index.domains[domain]}`}`;
  return html("span", { class: "swatch on-map", title, style: `--region: ${regionColour(region)}; --domain: ${domainColour(domain)}` });
}
