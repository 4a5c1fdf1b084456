// The frame around every figure, which redraws it to fit, and has the buttons that save it.
//
// A drawing's own attributes are black on white, and page.css overrides them for the screen. A saved file has no
// style sheet, so it is always fit for paper.

import { fill, html, svg } from "dom.js";
import { saveButtons } from "saving.js";
import { FONT } from "text.js";

/**
 * Returns a figure's `element`, its `drawing`, which is an SVG element, and a function that redraws it.
 * `draw(width)` returns the drawing's `height` and its `children`. For a saved copy it returns the `key`, which says in
 * words what the marks mean, and it may return a `title` that says more than `name`.
 */
export function figure(name, draw, ...tools) {
  const drawing = svg("svg", { role: "img", "aria-label": name, "font-family": FONT, "font-size": 12 });
  let drawn = {};
  const buttons = saveButtons(name, () => ({ drawing, title: drawn.title ?? name, key: drawn.key }));
  const gauge = html("div", {}); // it has the figure's width and no height, so drawing does not resize it
  const element = html("figure", {}, gauge, drawing, html("div", { class: "tools" }, tools, buttons));
  let width = 0;

  function redraw() {
    if (!width) return;
    drawn = draw(width);
    drawing.setAttribute("width", width);
    drawing.setAttribute("height", drawn.height);
    drawing.setAttribute("viewBox", `0 0 ${width} ${drawn.height}`);
    fill(drawing, drawn.children);
  }

  new ResizeObserver(() => {
    width = gauge.clientWidth;
    redraw();
  }).observe(gauge);
  return { element, drawing, redraw };
}

/** Returns a thin grey line through some points. */
export function rule(points) {
  return svg("polyline", { points: points.join(" "), fill: "none", stroke: "#98a0ae", "stroke-opacity": 0.6 });
}

/** Returns round values from `low` to `high`, for the ticks of an axis. */
export function ticks(low, high, most = 6) {
  const magnitude = 10 ** Math.floor(Math.log10((high - low) / most));
  const step = magnitude * [1, 2, 5, 10].find((factor) => (high - low) / (factor * magnitude) <= most);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step + 0);
}
