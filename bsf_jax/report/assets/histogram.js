// Draws the histogram of a block's strength.

import { ACCENT } from "colours.js";
import { tokensNoun } from "data.js";
import { count, significant, svg } from "dom.js";
import { figure, rule, ticks } from "figure.js";
import { smallText } from "text.js";

const HEIGHT = 96;
const TOP = 20;
const LEFT = 44;

/** `counts` are of equal bins from 0 to `peak`. The vertical scale is logarithmic, so that the few strong uses show. */
export function histogram(block, counts, peak) {
  const most = Math.max(...counts);
  const bottom = TOP + HEIGHT;
  const yOf = (uses) => bottom - (HEIGHT * Math.log(2 * uses)) / Math.log(2 * most);

  function draw(width) {
    const span = width - LEFT - 12;
    const barWidth = span / counts.length;
    const bars = counts.map((uses, i) => {
      if (!uses) return null;
      return svg("rect", { x: LEFT + i * barWidth, y: yOf(uses), width: barWidth - 1, height: bottom - yOf(uses), fill: ACCENT });
    });
    const powers = Array.from({ length: Math.floor(Math.log10(most)) + 1 }, (_, exponent) => 10 ** exponent);
    const children = [
      bars,
      rule([[LEFT, TOP], [LEFT, bottom], [LEFT + span, bottom]]),
      smallText(0, 10, `Number of ${tokensNoun}, on a log scale`),
      powers.map((power) => smallText(LEFT - 5, yOf(power) + 4, count(power), "end")),
      ticks(0, peak).map((tick) => smallText(LEFT + (span * tick) / peak, bottom + 14, significant(tick), "middle")),
      smallText(LEFT + span / 2, bottom + 29, "Strength", "middle"),
    ];
    return { height: bottom + 34, children, key: "Strength is the length of what the block adds to the reconstruction." };
  }
  return figure(`Strengths of block ${block}`, draw).element;
}
