// Chooses and orders the blocks of the list, from the view's settings:
// `search`, `sort`, `order`, `page`, `least`, `most`, and one for each of the filters.

import { allBlocks, index, isImages, regionName, shapesOf, tokensNoun } from "data.js";
import { clamp, count, significant } from "dom.js";
import { search } from "search.js";

export const PER_PAGE = 100;
const DENSE_FROM = 10; // percent of the tokens

const use = (block) => (100 * index.uses[block]) / index.tokenCount;
const hasAny = (value) => allBlocks.some((block) => value(block) !== undefined);
const hasWords = !isImages && index.wordStrengths.some(Boolean);
export const USUAL_SORT = hasWords ? "words" : "mean"; // the strongest blocks of all fire on punctuation
const hasOneSize = new Set(index.sizes).size === 1;
const largestSize = index.sizes.reduce((a, b) => Math.max(a, b));

/** What the list can be sorted by. A block may have no `value`, and then comes last. */
export const MEASURES = Object.fromEntries(
  Object.entries({
    words: {
      name: "strength on words",
      meaning: "Mean strength, counting 0 on marks, numbers and short tokens.",
      value: (block) => (hasWords ? index.wordStrengths[block] : undefined),
    },
    use: { name: "use", meaning: `The share of ${tokensNoun} on which it is active.`, value: use, unit: "%" },
    mean: { name: "mean strength", meaning: "Its mean strength, where it is active.", value: (block) => index.strengths[block] },
    peak: { name: "peak strength", meaning: "Its largest strength.", value: (block) => index.peaks[block] },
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
      meaning: `How well its ${index.areWordLists ? "tokens' embedding" : "model-labelled description"} predicts where it fires. Chance is 0.5.`,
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
const aboutRegion = ({ trait, sharing, blocks }, region) => `${regionName(region)} (${trait ? `${count(sharing)} of its ` : ""}${count(blocks)} blocks)`;
const inOrder = new Intl.Collator("en", { numeric: true }).compare;
const distinct = (values) => [...new Set(values)].sort(inOrder).map((value) => [`${value}`, `${value}`]);

/** What the list can be filtered by. `has(block, choice)` says whether a block passes. */
export const FILTERS = Object.fromEntries(
  Object.entries({
    use: {
      name: "Use",
      options: [["active", "active"], ["dense", `dense (over ${DENSE_FROM}%)`], ["dead", "dead"]],
      has: (block, choice) => ({ active: use(block) > 0, dense: use(block) > DENSE_FROM, dead: !use(block) && index.sizes[block] > 0 })[choice],
    },
    dimensions: {
      name: "Dimensions",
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
      options: numbered(index.regions.map(aboutRegion)),
      has: (block, choice) => `${index.regionOf[block]}` === choice,
    },
    domain: { name: "Domain", options: numbered(index.domains), has: (block, choice) => `${index.domainOf[block]}` === choice },
    back: {
      name: "Comes back",
      options: index.comesBack ? [["yes", "yes"], ["no", "no"]] : [],
      has: (block, choice) => index.sizes[block] > 0 && Boolean(index.comesBack[block]) === (choice === "yes"),
    },
  }).filter(([, filter]) => filter.options.length),
);

/** The settings that hide some blocks. */
export const NARROWING = ["least", "most", ...Object.keys(FILTERS)];

/** The settings on which a selection depends. */
export const SELECTING = ["search", "sort", "order", "page", ...NARROWING];

/**
 * Returns the selection that a view asks for. The list, its controls, the map and the address all follow it.
 *   settings     Each of `SELECTING` that is in force. One that is absent, or that means nothing, is null.
 *   blocks       The blocks to list, in order, and how many more are `hidden` by filters.
 *   page, pages  The page to show, from 1, and their number.
 *   measures     What the list can be sorted by, and the key of the `sort` in force.
 *   found        What a search found, or null.
 */
export async function select(view) {
  const found = view.search?.trim() ? await search(view.search) : null;
  const measures = found ? { strength: strengthOn(found), ...MEASURES } : MEASURES;
  const kept = (name, isValid) => (name in view && isValid(view[name]) ? view[name] : null);
  const settings = {
    search: view.search ?? null,
    sort: kept("sort", (key) => Object.hasOwn(measures, key)),
    order: kept("order", (order) => order === "rising"),
    least: kept("least", isFinite),
    most: kept("most", isFinite),
  };
  const sort = settings.sort ?? (found ? "strength" : USUAL_SORT);
  const { value } = measures[sort];

  const candidates = found ? [...found.hits.keys()] : allBlocks;
  let blocks = candidates;
  for (const [key, { options, has }] of Object.entries(FILTERS)) {
    settings[key] = kept(key, (choice) => options.some(([option]) => option === choice));
    if (settings[key] !== null) blocks = blocks.filter((block) => has(block, settings[key]));
  }
  if (settings.least !== null) blocks = blocks.filter((block) => value(block) >= Number(settings.least));
  if (settings.most !== null) blocks = blocks.filter((block) => value(block) <= Number(settings.most));

  const sign = settings.order ? 1 : -1;
  const keyOf = (block) => (block === found?.named ? -Number.MAX_VALUE : value(block) === undefined ? Number.MAX_VALUE : sign * value(block));
  const keyed = blocks.map((block) => ({ block, key: keyOf(block) })).sort((a, b) => a.key - b.key);
  const pages = Math.max(1, Math.ceil(blocks.length / PER_PAGE));
  const page = clamp(Math.floor(Number(view.page)) || 1, 1, pages);
  settings.page = page > 1 ? `${page}` : null;
  return { settings, blocks: keyed.map(({ block }) => block), hidden: candidates.length - blocks.length, page, pages, measures, sort, found };
}

/** Returns one of `NARROWING`, with its choice, as a reader would say it. */
export function filterInWords(key, choice) {
  if (!(key in FILTERS)) return `at ${key} ${choice}`;
  return `${FILTERS[key].name.toLowerCase()} ${FILTERS[key].options.find(([option]) => option === choice)[1]}`;
}

/** Returns a measure's value for a block, as text. */
export function formatted(measure, block) {
  const value = measure.value(block);
  return value === undefined ? "" : `${(measure.format ?? significant)(value)}${measure.unit ?? ""}`;
}

function strengthOn(found) {
  const meaning = "Mean strength on the query · how often it fires there.";
  return { name: "strength on the query", meaning, value: (block) => found.hits.get(block).strength };
}
