// Unpacks the parts that report/page.py packed into this file, each when it is first needed.
//
//   index      The settings, and a column for each fact about all blocks (catalogue.py)
//   words-0    Every word that can be searched for, and how often it occurs
//   hits-N     The blocks that fire on those words (corpus.py)
//   quotes-N   The quoted text, or one image (quotes.py, corpus.py)
//   blocks-N   The blocks' own pages (blocks.py)

import { byId } from "dom.js";

const unpacked = new Map();

/** Returns a promise of a part's content. */
export function part(name) {
  if (!unpacked.has(name)) unpacked.set(name, unpack(name));
  return unpacked.get(name);
}

async function unpack(name) {
  // The page starts while the browser is still reading the file. A part is whole once the next one has begun.
  if (!byId(name)?.nextElementSibling && document.readyState === "loading") {
    await new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));
  }
  const packed = await fetch(`data:;base64,${byId(name).textContent}`);
  return new Response(packed.body.pipeThrough(new DecompressionStream("gzip"))).json();
}

/** Returns one item of a list that is spread over numbered parts. */
export async function item(name, number, itemsPerPart) {
  const items = await part(`${name}-${Math.floor(number / itemsPerPart)}`);
  return items[number % itemsPerPart];
}

export const index = await part("index");
export const blockCount = index.uses.length;
export const allBlocks = [...index.uses.keys()];
/** The shapes that each block holds, alone or with others. */
export const shapesOf = new Map();
for (const shape of index.shapes) {
  for (const block of shape.blocks) shapesOf.set(block, [...(shapesOf.get(block) ?? []), shape]);
}
export const isImages = index.patchGrid !== null;
/** What a row of the codes is called. */
export const tokenNoun = isImages ? "patch" : "token";
export const tokensNoun = isImages ? "patches" : "tokens";
export const exampleNoun = isImages ? "picture" : "passage";

/** Returns the block that a query such as "12" or "#12" names, or null. */
export function blockNamed(query) {
  const digits = query.trim().match(/^#?(\d+)$/)?.[1];
  return digits !== undefined && Number(digits) < blockCount ? Number(digits) : null;
}

/**
 * Returns a block's page. Its `points`, and the `marks` in its examples, are lists of { place, strength, offsets, token },
 * weakest first. A point that has no passage has a place of -1.
 */
export async function blockPage(block) {
  const page = await item("blocks", block, index.blocksPerPart);
  if (!page.points) return page;
  return { ...page, points: uses(page.points, page.step), marks: uses(page.marks, page.step) };
}

function uses({ placeSteps, percents, offsets, tokens }, step) {
  let place = 0;
  const byPlace = placeSteps.map((placeStep, i) => {
    place += placeStep;
    return { place, strength: percents[i] / 100, offsets: offsets.map((axis) => axis[i] * step), token: tokens[i] };
  });
  return byPlace.sort((a, b) => a.strength - b.strength);
}
