// One block's page.

import { NO_BLOCK, address } from "address.js";
import { codePlot } from "code_plot.js";
import { index, isImages, shapesOf, tokensNoun } from "data.js";
import { chip, counted, fill, html, note, percent, significant } from "dom.js";
import { effects } from "effects.js";
import { entry } from "entries.js";
import { scoreOf } from "gallery.js";
import { histogram } from "histogram.js";
import { passage } from "passages.js";
import { heatMap, patch } from "pictures.js";
import { shapePlot } from "shape_plot.js";

const TOP_PATCHES = 24;
const example = isImages ? heatMap : passage;
const section = (title, ...children) => html("section", {}, html("h3", {}, title), children);

/** Returns the elements of a block's page. `page` is what `blockPage` returned. */
export async function blockView(block, page) {
  if (!index.sizes[block]) return [heading(block), note("This block is empty: it has no dimensions, and is never active.")];
  if (!page.points) return [heading(block), note(`This block is dead: it is active on none of these ${tokensNoun}.`), neighbours(page), match(page)];

  const picked = html("div", { id: "picked", "aria-live": "polite" });
  const showUse = async (use) => fill(picked, await example(block, page, use.row, new Map([[use.row, use]])));
  const [strongest, ...bands] = await examples(block, page);
  const plot = section(page.centre.length > 1 ? "Inside the block" : "Its codes", codePlot(block, page, showUse));
  plot.querySelector("figure").after(picked);
  const strength = section(
    "Strength",
    histogram(block, page.histogram, index.peaks[block] || 1),
    note("Strength is the length of what the block adds to the reconstruction."),
  );
  return [
    heading(block, page),
    mainTokens(page),
    isImages && (await topPatches(page)),
    html("div", { class: "columns" }, plot, strongest),
    html("div", { class: "flow" }, shapes(block), page.effects && section("In the output", effects(page)), strength, match(page), neighbours(page)),
    bands,
  ];
}

function heading(block, page) {
  const fact = (name, value) => html("span", {}, html("b", {}, value), ` ${name}`);
  const domain = index.domains[index.domainOf[block]];
  const described = index.descriptions[block];
  const score = described?.score == null ? "" : `; predicts firing with an accuracy of ${described.score.toFixed(2)}, where chance is 0.5`;
  const facts = [
    fact(`of ${tokensNoun} activate it`, percent(index.uses[block] / index.tokenCount)),
    page?.energies.length > 1 && fact(`of ${index.sizes[block]} dimensions used (energy by principal axis: ${page.energies.join(", ")}%)`, index.dimensions[block].toFixed(1)),
    domain && html("span", {}, "strongest in ", html("b", {}, domain)),
  ];
  return html(
    "header",
    {},
    html("h2", {}, `Block ${block}`),
    described && html("p", {}, described.text, html("small", {}, ` (model-labelled${score})`)),
    html("p", { class: "facts" }, facts),
  );
}

function shapes(block) {
  return shapesOf.get(block)?.map((shape) => {
    if (!shape.family) return section(`New shape: ${shape.shape}`, shapePlot(shape), note(scoreOf(shape)));
    const about = `Their order is ${shape.order.toFixed(2)}, where an even ${shape.shape} has 1. `;
    return section(`Known manifold: ${shape.family}`, shapePlot(shape), note(about, html("a", { href: address({ tab: "manifolds" }) }, "More")));
  });
}

function mainTokens({ main }) {
  const items = main.tokens.map((token, i) => {
    const href = address({ ...NO_BLOCK, search: token.trim(), page: null });
    const title = `${counted(main.uses[i], "use")}. Click to find its other blocks.`;
    return html("a", { href: token.trim() !== "" && href, title }, chip(token), html("small", {}, significant(main.strengths[i])));
  });
  const label = html("small", {}, `Main ${isImages ? "folders" : "tokens"}, with their mean strength:`);
  return html("p", { class: "tokens" }, label, items);
}

async function topPatches(page) {
  const strongest = page.quoted.toSorted((a, b) => b.strength - a.strength);
  const peaks = new Set(Object.values(page.bands).flat());
  const uses = strongest.filter((use) => peaks.has(use.row)).slice(0, TOP_PATCHES);
  const patches = await Promise.all(uses.map((use) => patch(page, use)));
  return section("Top patches, one from each image", html("div", { class: "patches" }, patches));
}

/** Returns a section for each band of strength. */
function examples(block, page) {
  const uses = new Map(page.quoted.map((use) => [use.row, use]));
  const meaning = note("The number is the peak strength. Hue is as in the plot, and deeper is stronger.");
  const sections = Object.entries(page.bands).map(async ([band, rows], number) => {
    const items = await Promise.all(rows.map((row) => example(block, page, row, uses)));
    return section(`Examples: ${band.toLowerCase()}`, number === 0 && meaning, html("div", { class: isImages && "heat-maps" }, items));
  });
  return Promise.all(sections);
}

function neighbours(page) {
  const entries = page.neighbours.map((other, i) => entry(other, page.overlaps[i].toFixed(2)));
  const meaning = "The number is the overlap of the two subspaces: 1 if they are equal, and 0 at right angles.";
  return section("Neighbours", html("div", { id: "near" }, entries), note(meaning));
}

function match({ match }) {
  if (!match) return null;
  const bold = (value) => html("b", {}, value.toFixed(2));
  const byDirection = match.squaredCosines.length > 1 && ` Direction by direction, the squared cosines are ${match.squaredCosines.join(", ")}.`;
  return section(
    "In the second dictionary",
    html("p", { id: "match" }, `Block ${match.block} there overlaps it by `, bold(match.overlap), ", and the next best by ", bold(match.secondOverlap), ".", byDirection),
    note("A wide gap between the two means that both dictionaries found this block."),
  );
}
