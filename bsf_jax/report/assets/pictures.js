// Shows an image dictionary's examples: patches, and heat maps whose colours are those of the block's plot.

import { useColour } from "colours.js";
import { index, part } from "data.js";
import { svg } from "dom.js";
import { figure } from "figure.js";

const PATCHES_AROUND = 2;

/** Returns a place's image, and the column and the line of its patch. */
function locate(place) {
  const [lines, columns] = index.patchGrid;
  const patch = place % (lines * columns);
  return { image: Math.floor(place / (lines * columns)), x: patch % columns, y: Math.floor(patch / columns) };
}

/** Returns the picture, in units of patches. Codes that hold no pictures get a plain ground. */
function ground(url) {
  const [height, width] = index.patchGrid;
  if (!url) return svg("rect", { width, height, fill: "#667085" });
  return svg("image", { href: url, width, height, preserveAspectRatio: "none" });
}

const square = ({ x, y }, attributes) => svg("rect", { x, y, width: 1, height: 1, ...attributes });

/** Returns a use's patch, outlined, with a little of the image around it. */
export async function patch(page, use) {
  const place = locate(use.place);
  const { url, origin } = await part(`quotes-${place.image}`);
  const side = 2 * PATCHES_AROUND + 1;
  const viewBox = [place.x - PATCHES_AROUND, place.y - PATCHES_AROUND, side, side].join(" ");
  const outline = square(place, { fill: "none", stroke: useColour(page, use), "stroke-width": 0.14 });
  return svg("svg", { viewBox, class: "patch", role: "img" }, svg("title", {}, origin), ground(url), outline);
}

/** Returns the image that holds a place, above its `label`, with the patches in `uses` coloured. */
export async function heatMap(block, page, place, uses, label) {
  const { image } = locate(place);
  const { url, origin } = await part(`quotes-${image}`);
  const [lines, columns] = index.patchGrid;
  const inImage = [...uses.values()].filter((use) => locate(use.place).image === image);

  function draw(width) {
    const grey = svg("g", { style: "filter: grayscale(1) brightness(0.75)" }, ground(url)); // so that all colour is the block's
    const cells = inImage.map((use) => square(locate(use.place), { fill: useColour(page, use), opacity: 0.3 + 0.65 * use.strength }));
    const outline = square(locate(place), { fill: "none", stroke: "white", "stroke-width": 0.1 });
    const picture = svg("g", { transform: `scale(${width / columns})` }, svg("title", {}, origin), grey, cells, outline);
    const key = "The block is active on the coloured patches. Hue is direction inside the block, and deeper is stronger.";
    return { height: (width * lines) / columns, children: picture, key };
  }
  return figure(`Block ${block} on picture ${image}, ${origin}`, draw, label).element;
}
