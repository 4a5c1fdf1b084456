// Shows passages of the text, with the tokens on which a block is active coloured as in its plot.

import { useColour } from "colours.js";
import { index, part } from "data.js";
import { html, significant, visible } from "dom.js";

/** Returns the passage around a row. `uses` maps rows to the uses of the block that are to be coloured. */
export async function passage(block, page, row, uses) {
  const { firstRow, tokens, starts, origins } = await part(`corpus-${Math.floor(row / index.rowsPerPart)}`);
  const place = row - firstRow;
  const document = starts.findLastIndex((start) => start <= place);
  const start = Math.max(place - index.tokensBefore, starts[document]);
  const stop = Math.min(place + index.tokensAfter + 1, starts[document + 1] ?? tokens.length);
  const strengthOf = (use) => significant(use.strength * index.peaks[block]);

  const pieces = [];
  let waiting = null; // a token that holds only the start of a character passes its colour on to the next
  for (let i = start; i < stop; i++) {
    const use = uses.get(firstRow + i);
    if (use && (!waiting || use.strength > waiting.strength)) waiting = use;
    if (!tokens[i]) continue;
    pieces.push(waiting ? highlight(tokens[i], page, waiting, waiting.row === row, strengthOf(waiting)) : visible(tokens[i]));
    waiting = null;
  }
  const text = html("span", { dir: "auto" }, pieces);
  return html("p", { class: "passage", title: origins[document] }, html("b", {}, strengthOf(uses.get(row))), text);
}

function highlight(token, page, use, isMain, strength) {
  const style = `--colour: ${useColour(page, use)}; --strength: ${use.strength}`;
  const [, space, rest] = token.match(/^( ?)(.+)$/s); // a space before a word is easier to see without colour
  return [space, html("mark", { style, class: isMain && "main", title: `Strength ${strength}` }, visible(rest))];
}
