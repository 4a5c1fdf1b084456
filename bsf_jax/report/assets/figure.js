// The frame around every figure, which redraws it to fit, and has the buttons that save it.
//
// A drawing's own attributes are black on white, and page.css overrides them for the screen. A saved file has no
// style sheet, so it is always fit for paper.

import { fill, html, svg } from "dom.js";
import { FONT, QUIET, paragraph, smallText, stacked, widthOf } from "marks.js";
import { saveButtons } from "saving.js";

const LINE_OF_LEGEND = 18;

/**
 * Returns a figure's `element`, its `drawing`, which is an SVG element, and a function that redraws it.
 * `draw(width)` returns the drawing's `height` and its `children`. It may also return:
 *   legend    Pairs of a name and a function that draws its symbol at a place.
 *   caption   A sentence to put below it.
 *   key       For a saved copy, what the marks mean in words.
 *   title     For a saved copy, a title that says more than `name`.
 */
export function figure(name, draw, ...tools) {
  const drawing = svg("svg", { role: "img", "aria-label": name, "font-family": FONT, "font-size": 12 });
  let drawn = {};
  const buttons = saveButtons(name, () => ({ drawing, title: drawn.title ?? name, key: drawn.key }));
  const gauge = html("div", {}); // it has the figure's width and no height, so drawing does not resize it
  const element = html("figure", {}, gauge, drawing, html("div", { class: "tools" }, tools, buttons));

  function redraw() {
    const width = gauge.clientWidth;
    if (!width) return;
    drawn = draw(width);
    const caption = paragraph(drawn.caption ?? "", width, { ...QUIET, "text-anchor": "middle" });
    const { height, children } = stacked(drawn, legend(drawn.legend ?? [], width), caption);
    for (const [name, value] of Object.entries({ width, height, viewBox: `0 0 ${width} ${height}` })) drawing.setAttribute(name, value);
    fill(drawing, children);
  }
  new ResizeObserver(redraw).observe(gauge);
  return { element, drawing, redraw };
}

/** Resolves once new figures have their height. A figure is drawn in the frame after it is added. */
export const figuresAreDrawn = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));

/** Lays out symbols with their names, in as many lines as they need. */
function legend(items, width) {
  let right = Infinity;
  let height = 0;
  const children = items.map(([name, symbol]) => {
    const length = 30 + widthOf(name, 11);
    if (right + length > width) {
      right = 0;
      height += LINE_OF_LEGEND;
    }
    const left = right;
    right += length;
    return [symbol([left + 10, height - 8]), smallText(left + 23, height - 4, name)];
  });
  return { height, children };
}
