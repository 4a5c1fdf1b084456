// A block's examples: passages of text, or pictures. Wherever the block is active, they have the colours of its plot.

import { useColour } from "colours.js";
import { exampleNoun, index, isImages, part } from "data.js";
import { chip, count, html, note, percent, section, significant, svg, visible } from "dom.js";
import { figure } from "figure.js";

const TOP_PATCHES = 24;
const PATCHES_AROUND = 2;
const example = isImages ? heatMap : passage;

/** Returns a section for each band of strength. */
export function examples(block, page) {
  if (index.hasPassages && !Object.keys(page.bands).length) {
    return [section("Examples", note(`This report quotes only part of the corpus, and none of this block's ${exampleNoun}s.`))];
  }
  const sections = Object.entries(page.bands).map(async ([band, { places, strengths, ranks }], number) => {
    const label = (i) => html("b", { title: `Rank ${count(ranks[i])} of ${count(page.passages)}` }, significant(strengths[i]));
    const items = await Promise.all(places.map((place, i) => example(block, page, place, page.marks, label(i))));
    const meaning = note(
      `The number is the peak strength. ${page.centre.length > 1 ? "Hue is as in the plot, and deeper" : "Deeper"} is stronger. `,
      ranks.at(-1) > ranks.length &&
        `The report quotes only part of the corpus, so these rank ${ranks.map(count).join(", ")} of its ${count(page.passages)} ${exampleNoun}s.`,
    );
    return section(`Examples: ${band.toLowerCase()}`, number === 0 && meaning, html("div", { class: isImages && "heat-maps" }, items));
  });
  return Promise.all(sections);
}

/** Returns the example of one point of the plot. */
export function pickedExample(block, page, use) {
  const label = html("b", {}, significant(use.strength * index.peaks[block], 2));
  if (use.place >= 0) return example(block, page, use.place, [use], label);
  return html("p", { class: "passage" }, label, html("span", {}, chip(use.token), html("small", {}, `This report does not hold its ${exampleNoun}.`)));
}

/** Returns the passage around a place, after its `label`, with the tokens of `uses` coloured. */
async function passage(block, page, place, uses, label) {
  const { firstPlace, tokens, starts, origins } = await part(`quotes-${Math.floor(place / index.placesPerPart)}`);
  const middle = place - firstPlace;
  const excerpt = starts.findLastIndex((start) => start <= middle);
  const start = Math.max(middle - index.tokensBefore, starts[excerpt]);
  const stop = Math.min(middle + index.tokensAfter + 1, starts[excerpt + 1] ?? tokens.length);

  const pieces = [];
  let waiting = null; // a token that holds only the start of a character passes its colour on to the next
  for (let i = start; i < stop; i++) {
    const use = uses.find((each) => each.place === firstPlace + i);
    if (use && (!waiting || use.strength > waiting.strength || use.place === place)) waiting = use;
    if (!tokens[i]) continue;
    pieces.push(waiting ? highlight(tokens[i], page, waiting, waiting.place === place) : visible(tokens[i]));
    waiting = null;
  }
  return html("p", { class: "passage", title: origins[excerpt] }, label, html("span", { dir: "auto" }, pieces));
}

function highlight(token, page, use, isMain) {
  const style = `--colour: ${useColour(page, use)}; --strength: ${use.strength}`;
  const title = `${percent(use.strength)} of the block's peak strength`;
  const [, space, rest] = token.match(/^( ?)(.+)$/s); // a space before a word is easier to see without colour
  return [space, html("mark", { style, class: isMain && "main", title }, visible(rest))];
}

// Pictures are drawn in units of patches.
const [lines, columns] = index.patchGrid ?? [];
const imageOf = (place) => Math.floor(place / (lines * columns));
const cornerOf = (place) => ({ x: place % columns, y: Math.floor(place / columns) % lines });
const square = (place, attributes) => svg("rect", { ...cornerOf(place), width: 1, height: 1, ...attributes });

/** Returns the `picture` that holds a place, and its `origin`. Codes that hold no pictures get a plain ground. */
async function pictureAt(place) {
  const { url, origin } = await part(`quotes-${imageOf(place)}`);
  const attributes = { width: columns, height: lines, href: url, preserveAspectRatio: "none", fill: "#667085" };
  return { origin, picture: svg(url ? "image" : "rect", attributes, svg("title", {}, origin)) };
}

/** Returns the strongest patch of each example, outlined, with a little of the image around it. */
export async function topPatches(page) {
  const peaks = Object.values(page.bands).flatMap((band) => band.places);
  const uses = page.marks.filter((use) => peaks.includes(use.place)).reverse();
  const patches = uses.slice(0, TOP_PATCHES).map(async (use) => {
    const { x, y } = cornerOf(use.place);
    const viewBox = [x - PATCHES_AROUND, y - PATCHES_AROUND, 2 * PATCHES_AROUND + 1, 2 * PATCHES_AROUND + 1].join(" ");
    const outline = square(use.place, { fill: "none", stroke: useColour(page, use), "stroke-width": 0.14 });
    return svg("svg", { viewBox, class: "patch", role: "img" }, (await pictureAt(use.place)).picture, outline);
  });
  return section("The strongest patch of each example", html("div", { class: "patches" }, await Promise.all(patches)));
}

/** Returns the image that holds a place, above its `label`, with the patches of `uses` coloured. */
async function heatMap(block, page, place, uses, label) {
  const { picture, origin } = await pictureAt(place);
  picture.style.filter = "grayscale(1) brightness(0.75)"; // so that all colour is the block's
  const inImage = uses.filter((use) => imageOf(use.place) === imageOf(place));
  const cells = inImage.map((use) => square(use.place, { fill: useColour(page, use), opacity: 0.3 + 0.65 * use.strength }));
  const outline = square(place, { fill: "none", stroke: "white", "stroke-width": 0.1 });
  const draw = (width) => ({
    height: (width * lines) / columns,
    children: svg("g", { transform: `scale(${width / columns})` }, picture, cells, outline),
    key: "The block is active on the coloured patches. Hue is direction inside the block, and deeper is stronger.",
  });
  return figure(`Block ${block} on picture ${imageOf(place)}, ${origin}`, draw, label).element;
}
