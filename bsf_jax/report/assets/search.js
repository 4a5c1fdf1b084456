// Finds the blocks that answer a query.

import { allBlocks, blockNamed, index, item, part } from "data.js";

const SUGGESTIONS = 10;
// A letter of a script that has spaces between its words. Words in other scripts may begin and end anywhere.
const LETTER = "(?![\\p{sc=Han}\\p{sc=Hiragana}\\p{sc=Katakana}\\p{sc=Thai}\\p{sc=Lao}\\p{sc=Khmer}\\p{sc=Myanmar}])[\\p{L}\\p{M}\\p{N}_]";
const EDGE_OF_WORD = `(?:(?<!${LETTER})|(?!${LETTER}))`;

/**
 * Returns what a query finds, or null if it is blank:
 *   hits      The blocks, as a Map. Those that fire on the word have a `score` and a `recall`, in Python's order.
 *             The others have a `reason`: they match by number, description or domain.
 *   named     The block whose number the query is, or null.
 *   word      The indexed `text` that was found, its `uses`, the `total` of blocks that fire on it, and how many of
 *             those are `kept`. It `isWhole` unless it is only the end of the query. It is null if nothing was found.
 *   similar   Other indexed words that hold the query, or that it holds.
 */
export async function search(query) {
  const wanted = soughtText(query);
  if (!wanted) return null;
  const named = blockNamed(query);
  const { words, counts } = await part("words-0");
  const number = [wanted, ...endings(wanted)].map((text) => words.indexOf(text)).find((place) => counts[place] > 0);
  const hits = new Map();
  let word = null;
  if (number !== undefined && !(named !== null && wanted.startsWith("#"))) {
    const { total, blocks, scores, firings } = await item("hits", number, index.wordsPerPart);
    blocks.forEach((block, i) => hits.set(block, { score: scores[i], recall: firings[i] / counts[number] }));
    word = { text: words[number], isWhole: words[number] === wanted, uses: counts[number], total, kept: blocks.length };
  }
  if (named !== null && !hits.has(named)) hits.set(named, { reason: "number" });
  const wholeWord = new RegExp(`${EDGE_OF_WORD}${wanted.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")}s?${EDGE_OF_WORD}`, "iu");
  const hasLetters = /[\p{L}\p{N}]/u.test(wanted); // or a comma would find every list of words
  for (const block of allBlocks) {
    if (hits.has(block)) continue;
    const description = index.descriptions[block]?.text;
    if (description && hasLetters && wholeWord.test(description)) hits.set(block, { reason: index.areWordLists ? "main words" : "description" });
    else if (index.domains[index.domainOf[block]]?.toLowerCase() === wanted) hits.set(block, { reason: "domain" });
  }
  return { hits, named, word, similar: similarWords(wanted, words, counts, !word?.isWhole) };
}

/** Returns the query that finds a word. A number is quoted, so that it is not taken for a block's. */
export const queryFor = (word) => (blockNamed(word) === null ? word.trim() : `"${word.trim()}"`);

/** Returns the text that a query looks for, as the index spells it. */
export const soughtText = (query) => query.trim().replace(/^"(.*[\p{L}\p{N}].*)"$/u, "$1").replace(/\s+/g, " ").toLowerCase();

/** Returns the endings of a phrase that start at a word, longest first. A phrase counts at its last token, as they do. */
function endings(phrase) {
  const starts = [...phrase.matchAll(new RegExp(`${EDGE_OF_WORD}(?=[\\p{L}\\p{N}])`, "gu"))].map((match) => match.index);
  return starts.filter((start) => start > 0).map((start) => phrase.slice(start));
}

/** Words that start with the query come first, and then the commonest. A query that is no word also gets its own parts. */
function similarWords(wanted, words, counts, withParts) {
  const hasMarks = (text) => /[^\p{L}\p{M}\p{N} ]/u.test(text);
  const holdsIt = (word) => word.includes(wanted) && (hasMarks(wanted) || !hasMarks(word)) && (wanted.includes(" ") || !word.includes(" "));
  const isPart = (word) => wanted.includes(word) && (2 * word.length >= wanted.length || wanted.split(" ").includes(word) || /[^ -~]/.test(word));
  const isSimilar = (word) => word !== wanted && (holdsIt(word) || (withParts && isPart(word)));
  const closeness = (word) => (word.startsWith(wanted) ? 2 : Math.min(word.length / wanted.length, 1));
  const similar = [...words.keys()].filter((i) => counts[i] && isSimilar(words[i]));
  similar.sort((a, b) => closeness(words[b]) - closeness(words[a]) || counts[b] - counts[a]);
  return similar.slice(0, SUGGESTIONS).map((i) => words[i]);
}
