// What the list can be sorted and filtered by, and the blocks that a view selects.

import { view } from "address.js";
import { allBlocks, index, shapesOf, tokensNoun } from "data.js";
import { count, percent, significant } from "dom.js";

const DENSE_FROM = 10; // percent of the tokens

const use = (block) => (100 * index.uses[block]) / index.tokenCount;
const hasOneSize = new Set(index.sizes).size === 1;
const largestSize = index.sizes.reduce((a, b) => Math.max(a, b));

/** Each measure's name, meaning and value. The first is the usual one, since the strongest blocks of all fire on marks. */
const ALL_MEASURES = {
  words: ["strength on words", "Mean strength, counting 0 on marks, numbers and short tokens.", (block) => index.wordStrengths?.[block]],
  mean: ["mean strength", "Its mean strength, where it is active.", (block) => index.strengths[block]],
  peak: ["peak strength", "Its largest strength.", (block) => index.peaks[block]],
  use: ["use", `The share of ${tokensNoun} on which it is active.`, use, (block) => `${significant(use(block))}%`],
  dimensions: [
    "dimensions used",
    "How many dimensions its codes fill. It is 1 if they all lie on one axis.",
    (block) => (largestSize > 1 ? index.dimensions[block] : undefined),
  ],
  size: ["size", "How many dimensions it has.", (block) => (hasOneSize ? undefined : index.sizes[block])],
  shape: [
    "shape score",
    "The evidence that its words form a new shape. The Manifolds tab explains it.",
    (block) => shapesOf.get(block)?.find((shape) => "score" in shape)?.score,
  ],
  description: [
    "description score",
    `How well its ${index.areWordLists ? "tokens' embedding" : "model-labelled description"} predicts where it fires. Chance is 0.5.`,
    (block) => index.descriptions[block]?.score ?? undefined,
  ],
  margin: ["reproducibility", "Its overlap with its best match in the second dictionary, less that with the next best.", (block) => index.margins?.[block]],
  number: ["number", "Its number.", (block) => block, String],
};

/** The measures that this report has. A block may have no `value`, and then comes last. */
export const MEASURES = {};
for (const [key, [name, meaning, value, format]] of Object.entries(ALL_MEASURES)) {
  if (allBlocks.some((block) => value(block) !== undefined)) MEASURES[key] = { name, meaning, value, format };
}

/** Returns a block's value of a measure, as text. */
export const formatted = ({ value, format }, block) => format?.(block) ?? (value(block) === undefined ? "" : significant(value(block)));

/** Returns a filter that has an option for each of `texts`, and passes the blocks whose `column` has that option's number. */
const byNumber = (name, column, texts) => ({ name, options: texts.map((text, i) => [i, text]), has: (block, choice) => `${column[block]}` === choice });
const aboutRegion = ({ name, trait, sharing, blocks }) => `${name} (${trait ? `${count(sharing)} of its ` : ""}${count(blocks)} blocks)`;
const shapesIn = (block) => shapesOf.get(block)?.flatMap((shape) => (shape.family ? ["known", shape.shape] : [shape.shape])) ?? [];
const distinct = (values) => [...new Set(values)].sort(new Intl.Collator("en", { numeric: true }).compare).map((value) => [value, value]);

/** The filters that this report has. `has(block, choice)` says whether a block passes. */
export const FILTERS = Object.fromEntries(
  Object.entries({
    use: {
      name: "Use",
      options: [["active", "active"], ["dense", `dense (over ${DENSE_FROM}%)`], ["dead", "dead"]],
      has: (block, choice) => ({ active: use(block) > 0, dense: use(block) > DENSE_FROM, dead: !use(block) && index.sizes[block] > 0 })[choice],
    },
    dimensions: {
      name: "Dimensions",
      options: largestSize > 1 ? Array.from({ length: largestSize }, (_, i) => [i + 1, `about ${i + 1}`]) : [],
      has: (block, choice) => `${Math.round(index.dimensions[block])}` === choice,
    },
    size: { name: "Size", options: hasOneSize ? [] : distinct(index.sizes), has: (block, choice) => `${index.sizes[block]}` === choice },
    shape: { name: "Shape", options: distinct([...shapesOf.keys()].flatMap(shapesIn)), has: (block, choice) => shapesIn(block).includes(choice) },
    region: byNumber("Region", index.regionOf, index.regions.map(aboutRegion)),
    domain: byNumber("Domain", index.domainOf, index.domains),
    back: {
      name: "Comes back",
      options: index.comesBack ? [["yes", "yes"], ["no", "no"]] : [],
      has: (block, choice) => index.sizes[block] > 0 && Boolean(index.comesBack[block]) === (choice === "yes"),
    },
  }).filter(([, filter]) => filter.options.length),
);

/**
 * Returns the `blocks` that the view lists, in order, how many more are `hidden` by filters, and the `measure` that orders
 * them. `inWords` says how they were chosen, and is empty if they are all the blocks. `found` is what a search found, or null.
 */
export function select(found, sort) {
  const settings = view();
  const measure = MEASURES[sort] ?? matchWith(found);
  const { value } = measure;
  const tests = []; // each with its words
  for (const [key, { name, options, has }] of Object.entries(FILTERS)) {
    const option = options.find(([choice]) => `${choice}` === settings[key]);
    if (option) tests.push([`${name.toLowerCase()} ${option[1]}`, (block) => has(block, settings[key])]);
  }
  if (settings.least) tests.push([`at least ${settings.least}`, (block) => value(block) >= Number(settings.least)]);
  if (settings.most) tests.push([`at most ${settings.most}`, (block) => value(block) <= Number(settings.most)]);
  const candidates = found ? [...found.hits.keys()] : allBlocks;
  const passing = candidates.filter((block) => tests.every(([, passes]) => passes(block)));

  const sign = settings.order ? 1 : -1;
  const keyOf = (block) => (block === found?.named ? -Number.MAX_VALUE : value(block) === undefined ? Number.MAX_VALUE : sign * value(block));
  const keyed = passing.map((block) => ({ block, key: keyOf(block) })).sort((a, b) => a.key - b.key);
  const inWords = [found && `search “${settings.search.trim()}”`, ...tests.map(([words]) => words)].filter(Boolean).join(", ");
  return { blocks: keyed.map(({ block }) => block), hidden: candidates.length - passing.length, measure, inWords };
}

function matchWith({ hits }) {
  const format = ({ reason, score, recall }) => (reason ? `by ${reason}` : `${significant(score, 2)} · ${percent(recall)}`);
  return {
    name: "match with the query",
    meaning: "Recall times precision on the query · how often it fires there.",
    value: (block) => hits.get(block).score,
    format: (block) => format(hits.get(block)),
  };
}
