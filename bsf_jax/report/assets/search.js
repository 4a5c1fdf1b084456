// Finds the blocks that answer a query.

import { allBlocks, blockCount, index, item, part } from "data.js";

const SUGGESTIONS = 10;

/**
 * Returns what a query finds:
 *   hits      The blocks, best first, as a Map. Those that fire on the word have a `strength` and a `percent` of its
 *             uses. The others have a `reason`: they match by number, description or domain.
 *   word      The word's `uses` and the `total` of blocks that fire on it, or null if it was not encoded.
 *   similar   Other encoded words that hold the query, or that it holds.
 */
export async function search(query) {
  const wanted = query.trim().toLowerCase();
  const { words, counts } = await part("words");
  const number = words.indexOf(wanted);
  const hits = new Map();
  let word = null;
  if (number >= 0) {
    const { total, blocks, strengths, percents } = await item("hits", number, index.wordsPerPart);
    blocks.forEach((block, i) => hits.set(block, { strength: strengths[i], percent: percents[i] }));
    word = { uses: counts[number], total, listed: blocks.length };
  }
  for (const block of allBlocks) {
    const reason = reasonToList(block, wanted);
    if (reason && !hits.has(block)) hits.set(block, { reason });
  }
  return { hits, word, similar: similarWords(wanted, words, counts, word === null) };
}

/** Returns the block that a query such as "12" or "#12" names, or null. */
export function blockNamed(query) {
  const digits = query.trim().match(/^#?(\d+)$/)?.[1];
  return digits !== undefined && Number(digits) < blockCount ? Number(digits) : null;
}

function reasonToList(block, wanted) {
  if (wanted === `${block}` || wanted === `#${block}`) return "number";
  if (index.descriptions[block]?.text.toLowerCase().includes(wanted)) return "description";
  return index.domains[index.domainOf[block]]?.toLowerCase() === wanted ? "domain" : null;
}

/** Words that start with the query come first, and then the commonest. A query that is no word also gets its own parts. */
function similarWords(wanted, words, counts, withParts) {
  const isSimilar = (word) => word !== wanted && (word.includes(wanted) || (withParts && word && wanted.includes(word)));
  const closeness = (word) => (word.startsWith(wanted) ? 2 : Math.min(word.length / wanted.length, 1));
  const similar = [...words.keys()].filter((i) => isSimilar(words[i]));
  similar.sort((a, b) => closeness(words[b]) - closeness(words[a]) || counts[b] - counts[a]);
  return similar.slice(0, SUGGESTIONS).map((i) => words[i]);
}
