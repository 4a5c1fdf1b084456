// One block's page.

import { searchLink, tabLink } from "address.js";
import { codePlot } from "code_plot.js";
import { index, isImages, shapesOf, tokensNoun } from "data.js";
import { chip, count, counted, fill, html, note, percent, significant } from "dom.js";
import { effects } from "effects.js";
import { entry } from "entries.js";
import { blockLinks, scoreOf } from "gallery.js";
import { histogram } from "histogram.js";
import { passage } from "passages.js";
import { heatMap, patch } from "pictures.js";
import { figuresAreDrawn } from "scrolling.js";
import { queryFor } from "search.js";
import { shapePlot } from "shape_plot.js";

const TOP_PATCHES = 24;
const example = isImages ? heatMap : passage;
const exampleNoun = isImages ? "picture" : "passage";
const section = (title, ...children) => html("section", {}, html("h3", {}, title), children);

/** Returns the elements of a block's page. `page` is what `blockPage` returned. */
export async function blockView(block, page) {
  if (!index.sizes[block]) return [heading(block), note("This block is empty: it has no dimensions, and is never active.")];
  if (!page.points) return [heading(block), note(`This block is dead: it is active on none of these ${tokensNoun}.`), neighbours(page), match(page)];

  const picked = html("div", { id: "picked", "aria-live": "polite" });
  async function showUse(use) {
    fill(picked, await pickedUse(block, page, use));
    await figuresAreDrawn();
    picked.scrollIntoView({ block: "nearest" });
  }
  const [strongest, ...bands] = await examples(block, page);
  const plot = section(page.centre.length > 1 ? "Inside the block" : "Its codes", codePlot(block, page, showUse));
  plot.querySelector("figure > svg").after(picked);
  const strength = section(
    "Strength",
    histogram(block, page.histogram, index.peaks[block] || 1),
    note("Strength is the length of what the block adds to the reconstruction."),
  );
  return [
    heading(block, page),
    mainTokens(page),
    isImages && page.marks.length > 0 && (await topPatches(page)),
    html("div", { class: "columns" }, plot, strongest),
    html("div", { class: "flow" }, shapes(block), page.effects && section("In the output", effects(page)), strength, match(page), neighbours(page)),
    bands,
  ];
}

function heading(block, page) {
  const fact = (name, value) => html("span", {}, html("b", {}, value), ` ${name}`);
  const domain = index.domains[index.domainOf[block]];
  const facts = [
    fact(`of ${tokensNoun} activate it`, percent(index.uses[block] / index.tokenCount)),
    page?.centre.length > 1 && fact(`of ${index.sizes[block]} dimensions used`, index.dimensions[block].toFixed(1)),
    domain && html("span", {}, index.domainsAreModelLabelled ? "model-labelled domain: " : "strongest in ", html("b", {}, domain)),
  ];
  return html("header", {}, html("h2", {}, `Block ${block}`), description(block), html("p", { class: "facts" }, facts));
}

function description(block) {
  const { text, score } = index.descriptions[block] ?? {};
  const accuracy = score != null && `predicts firing with an accuracy of ${score.toFixed(2)}, where chance is 0.5`;
  if (index.areWordLists) return accuracy && note(`The mean embedding of its tokens ${accuracy}.`); // its main tokens follow
  return text && html("p", {}, text, html("small", {}, ` (model-labelled${accuracy ? `; ${accuracy}` : ""})`));
}

function shapes(block) {
  return shapesOf.get(block)?.map((shape) => {
    const others = shape.blocks.filter((other) => other !== block);
    const together = others.length > 0 && ["It makes this shape together with latents ", blockLinks(others), ". "];
    const plot = shapePlot(shape, true);
    if (!shape.family) return section(`New shape: ${shape.shape}`, plot, note(together, scoreOf(shape)));
    const about = `Their order is ${shape.order.toFixed(2)}, where an even ${shape.shape} has 1. `;
    return section(`Known manifold: ${shape.family}`, plot, note(together, about, tabLink("manifolds", "More")));
  });
}

function mainTokens({ main }) {
  const items = main.tokens.map((token, i) => {
    const content = [chip(token), html("small", {}, significant(main.strengths[i]))];
    const uses = counted(main.uses[i], "use");
    if (!token.trim()) return html("span", { title: uses }, content);
    return searchLink(queryFor(token), { title: `${uses}. Click to find its other blocks.` }, content);
  });
  const label = html("small", {}, `Main ${isImages ? "folders" : "tokens"}, with their mean strength:`);
  return html("p", { class: "tokens" }, label, items);
}

async function topPatches(page) {
  const peaks = new Set(Object.values(page.bands).flatMap((band) => band.places));
  const uses = page.marks.filter((use) => peaks.has(use.place)).sort((a, b) => b.strength - a.strength);
  const patches = await Promise.all(uses.slice(0, TOP_PATCHES).map((use) => patch(page, use)));
  return section("The strongest patch of each example", html("div", { class: "patches" }, patches));
}

function pickedUse(block, page, use) {
  const label = html("b", {}, significant(use.strength * index.peaks[block], 2));
  if (use.place >= 0) return example(block, page, use.place, new Map([[use.place, use]]), label);
  return html("p", { class: "passage" }, label, html("span", {}, chip(use.token), html("small", {}, `This report does not hold its ${exampleNoun}.`)));
}

/** Returns a section for each band of strength. */
function examples(block, page) {
  if (!Object.keys(page.bands).length) {
    return index.hasPassages ? [section("Examples", note(`This report quotes only part of the corpus, and none of this block's ${exampleNoun}s.`))] : [];
  }
  const uses = new Map(page.marks.map((use) => [use.place, use]));
  const sections = Object.entries(page.bands).map(async ([band, { places, strengths, ranks }], number) => {
    const label = (i) => html("b", { title: `Rank ${count(ranks[i])} of ${count(page.passages)}` }, significant(strengths[i]));
    const items = await Promise.all(places.map((place, i) => example(block, page, place, uses, label(i))));
    const meaning = number === 0 && note(`The number is the peak strength. ${page.centre.length > 1 ? "Hue is as in the plot, and deeper" : "Deeper"} is stronger. `, aboutRanks(ranks, page));
    return section(`Examples: ${band.toLowerCase()}`, meaning, html("div", { class: isImages && "heat-maps" }, items));
  });
  return Promise.all(sections);
}

/** Says which of the strongest examples these are, unless they are the very strongest. */
function aboutRanks(ranks, page) {
  if (ranks.at(-1) === ranks.length) return null;
  return `The report quotes only part of the corpus, so these rank ${ranks.map(count).join(", ")} of its ${count(page.passages)} ${exampleNoun}s.`;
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
