// Chooses and orders the blocks of the list, from the view's settings:
// `search`, `sort`, `order`, `least`, `most`, and one for each of the filters.

import { allBlocks, index, shapesOf, tokensNoun } from "data.js";
import { significant } from "dom.js";
import { search } from "search.js";

const DENSE_FROM = 10; // percent of the tokens

const use = (block) => (100 * index.uses[block]) / index.tokenCount;
const hasAny = (value) => allBlocks.some((block) => value(block) !== undefined);
const hasOneSize = new Set(index.sizes).size === 1;
const largestSize = index.sizes.reduce((a, b) => Math.max(a, b));

/** What the list can be sorted by. A block may have no `value`, and then comes last. */
export const MEASURES = Object.fromEntries(
  Object.entries({
    use: { name: "use", meaning: `The share of ${tokensNoun} on which it is active.`, value: use, unit: "%" },
    mean: { name: "mean strength", meaning: "The mean length of its code, where it is active.", value: (block) => index.strengths[block] },
    peak: { name: "peak strength", meaning: "The length of its longest code.", value: (block) => index.peaks[block] },
    dimensions: {
      name: "dimensions used",
      meaning: "How many dimensions its codes fill. It is 1 if they all lie on one axis.",
      value: (block) => (largestSize > 1 ? index.dimensions[block] : undefined),
    },
    size: { name: "size", meaning: "How many dimensions it has.", value: (block) => (hasOneSize ? undefined : index.sizes[block]) },
    shape: {
      name: "shape score",
      meaning: "The evidence that its words form a new shape. The Manifolds tab explains it.",
      value: (block) => shapesOf.get(block)?.find((shape) => "score" in shape)?.score,
    },
    description: {
      name: "description score",
      meaning: "How well its model-labelled description predicts where it fires. Chance is 0.5.",
      value: (block) => index.descriptions[block]?.score ?? undefined,
    },
    margin: {
      name: "reproducibility",
      meaning: "Its overlap with its best match in the second dictionary, less that with the next best.",
      value: (block) => index.margins?.[block],
    },
    number: { name: "number", meaning: "Its number.", value: (block) => block, format: String },
  }).filter(([, measure]) => hasAny(measure.value)),
);

const numbered = (names) => names.map((name, number) => [`${number}`, name]);
const distinct = (values) => [...new Set(values)].sort().map((value) => [`${value}`, `${value}`]);

/** What the list can be filtered by. `has(block, choice)` says whether a block passes. */
export const FILTERS = Object.fromEntries(
  Object.entries({
    use: {
      name: "Use",
      options: [["active", "active"], ["dense", `dense (over ${DENSE_FROM}%)`], ["dead", "dead"]],
      has: (block, choice) => ({ active: use(block) > 0, dense: use(block) > DENSE_FROM, dead: !use(block) && index.sizes[block] > 0 })[choice],
    },
    dimensions: {
      name: "Dimensions used",
      options: largestSize > 1 ? Array.from({ length: largestSize }, (_, i) => [`${i + 1}`, `about ${i + 1}`]) : [],
      has: (block, choice) => `${Math.round(index.dimensions[block])}` === choice,
    },
    size: { name: "Size", options: hasOneSize ? [] : distinct(index.sizes), has: (block, choice) => `${index.sizes[block]}` === choice },
    shape: {
      name: "Shape",
      options: distinct(index.shapes.flatMap((shape) => (shape.family ? ["known", shape.shape] : [shape.shape]))),
      has: (block, choice) => shapesOf.get(block)?.some((shape) => shape.shape === choice || (choice === "known" && shape.family)),
    },
    region: {
      name: "Region",
      options: numbered(index.regions.map((region) => region.name)),
      has: (block, choice) => `${index.regionOf[block]}` === choice,
    },
    domain: { name: "Domain", options: numbered(index.domains), has: (block, choice) => `${index.domainOf[block]}` === choice },
  }).filter(([, filter]) => filter.options.length),
);

/** The settings on which a selection depends. */
export const SELECTING = ["search", "sort", "order", "least", "most", ...Object.keys(FILTERS)];

/** Returns the `blocks` to list, the `measures` on offer, the key of the `sort` in force, and what a search `found`. */
export async function select(view) {
  const found = view.search?.trim() ? await search(view.search) : null;
  const measures = found ? { strength: strengthOn(found), ...MEASURES } : MEASURES;
  const sort = Object.hasOwn(measures, view.sort) ? view.sort : found ? "strength" : "mean";
  const { value } = measures[sort];

  let blocks = found ? [...found.hits.keys()] : allBlocks;
  for (const [key, filter] of Object.entries(FILTERS)) {
    if (key in view) blocks = blocks.filter((block) => filter.has(block, view[key]));
  }
  if ("least" in view) blocks = blocks.filter((block) => value(block) >= Number(view.least));
  if ("most" in view) blocks = blocks.filter((block) => value(block) <= Number(view.most));

  const sign = view.order === "rising" ? 1 : -1;
  const keyed = blocks.map((block) => ({ block, key: value(block) === undefined ? Number.MAX_VALUE : sign * value(block) }));
  keyed.sort((a, b) => a.key - b.key);
  return { blocks: keyed.map(({ block }) => block), measures, sort, found, isNarrowed: blocks !== allBlocks };
}

/** Returns a measure's value for a block, as text. */
export function formatted(measure, block) {
  const value = measure.value(block);
  return value === undefined ? "" : `${(measure.format ?? significant)(value)}${measure.unit ?? ""}`;
}

function strengthOn(found) {
  const meaning = "Mean strength on the word · how often it fires there.";
  return { name: "strength on the word", meaning, value: (block) => found.hits.get(block).strength };
}
