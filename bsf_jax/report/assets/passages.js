// Shows passages of the text, with the tokens on which a block is active coloured as in its plot.

import { useColour } from "colours.js";
import { index, part } from "data.js";
import { html, percent, visible } from "dom.js";

/** Returns the passage around a place, after its `label`. `uses` maps places to the uses that are to be coloured. */
export async function passage(block, page, place, uses, label) {
  const { firstPlace, tokens, starts, origins } = await part(`quotes-${Math.floor(place / index.placesPerPart)}`);
  const middle = place - firstPlace;
  const excerpt = starts.findLastIndex((start) => start <= middle);
  const start = Math.max(middle - index.tokensBefore, starts[excerpt]);
  const stop = Math.min(middle + index.tokensAfter + 1, starts[excerpt + 1] ?? tokens.length);

  const pieces = [];
  let waiting = null; // a token that holds only the start of a character passes its colour on to the next
  for (let i = start; i < stop; i++) {
    const use = uses.get(firstPlace + i);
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
