// The two plots along a block's strength: its histogram, and the codes of a block that has one dimension.

import { ACCENT } from "colours.js";
import { index, tokensNoun } from "data.js";
import { count, shownAlone, significant, svg } from "dom.js";
import { figure } from "figure.js";
import { rule, smallText } from "marks.js";

export const ABOUT_STRENGTH = "Strength is the length of what the block adds to the reconstruction.";
const MOST_TICKS = 6;

/** Returns the axes as `children`, the plot's whole `height`, and `xOf`, which places a share of the block's peak. */
function axes(block, left, bottom, width) {
  const peak = index.peaks[block] || 1;
  const xOf = (share) => left + (width - left - 14) * share;
  const magnitude = 10 ** Math.floor(Math.log10(peak / MOST_TICKS));
  const step = magnitude * [1, 2, 5, 10].find((factor) => peak <= MOST_TICKS * factor * magnitude);
  const ticks = Array.from({ length: peak / step + 1 }, (_, i) => smallText(xOf((i * step) / peak), bottom + 14, significant(i * step), "middle"));
  const frame = rule([[left, 0], [left, bottom], [xOf(1), bottom]]);
  return { xOf, height: bottom + 34, children: [frame, ticks, smallText(xOf(0.5), bottom + 29, "Strength", "middle")] };
}

/** `counts` are of equal bins from 0 to the peak. The vertical scale is logarithmic, so that the few strong uses show. */
export function histogram(block, counts) {
  const most = Math.max(...counts);
  const bottom = 104;
  const yOf = (uses) => bottom - (96 * Math.log(2 * uses)) / Math.log(2 * most);

  function draw(width) {
    const { xOf, height, children } = axes(block, 44, bottom, width);
    const barWidth = (xOf(1) - xOf(0)) / counts.length - 1;
    const bar = (uses, i) => svg("rect", { x: xOf(i / counts.length), y: yOf(uses), width: barWidth, height: bottom - yOf(uses), fill: ACCENT });
    const powers = Array.from({ length: Math.log10(most) + 1 }, (_, exponent) => 10 ** exponent);
    children.push(counts.map((uses, i) => uses > 0 && bar(uses, i)));
    children.push(powers.map((power) => smallText(xOf(0) - 5, yOf(power) + 4, count(power), "end")));
    return { height, children, caption: `Heights are numbers of ${tokensNoun}, on a log scale.`, key: ABOUT_STRENGTH };
  }
  return figure(`Strengths of block ${block}`, draw).element;
}

/** Lays out the codes of a block that has one dimension, and so no direction: a row for each of its main tokens. */
export function strengthsByToken(block, page, width) {
  const tokens = page.mainTokens.map(([token]) => token).filter((token) => page.points.some((use) => use.token === token));
  const rows = [...tokens.map(shownAlone), "others"];
  const rowHeight = 24;
  const { xOf, height, children } = axes(block, 96, rowHeight * rows.length, width);
  const places = page.points.map((use, i) => {
    const row = tokens.includes(use.token) ? tokens.indexOf(use.token) : tokens.length;
    const jitter = (i * 0.618) % 1;
    return [xOf(use.strength), rowHeight * (row + 0.2 + 0.6 * jitter)];
  });
  const names = rows.map((name, row) => smallText(xOf(0) - 8, rowHeight * (row + 0.5) + 4, [...name].slice(0, 14).join(""), "end"));
  return { places, height, children: [children, names], title: "strength by token" };
}
