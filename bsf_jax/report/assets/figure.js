// The frame around every figure, which redraws it to fit, and saves it as SVG or PNG.
//
// A drawing's own attributes are black on white, and page.css overrides them for the screen. A saved file has no
// style sheet, so it is always fit for paper.

import { fill, html, svg } from "dom.js";

const PNG_SCALE = 4;
export const FONT = "Helvetica, Arial, sans-serif";

/**
 * Returns a figure's `element`, its `drawing`, which is an SVG element, and a function that redraws it.
 * `draw(width)` returns the drawing's `height` and its `children`.
 */
export function figure(name, draw, ...tools) {
  const drawing = svg("svg", { role: "img", "aria-label": name, "font-family": FONT, "font-size": 12 });
  const buttons = saveButtons(name, () => new XMLSerializer().serializeToString(drawing));
  const gauge = html("div", {}); // it has the figure's width and no height, so drawing does not resize it
  const element = html("figure", {}, gauge, drawing, html("div", { class: "tools" }, tools, buttons));
  let width = 0;

  function redraw() {
    if (!width) return;
    const { height, children } = draw(width);
    drawing.setAttribute("width", width);
    drawing.setAttribute("height", height);
    drawing.setAttribute("viewBox", `0 0 ${width} ${height}`);
    fill(drawing, children);
  }

  new ResizeObserver(() => {
    width = gauge.clientWidth;
    redraw();
  }).observe(gauge);
  return { element, drawing, redraw };
}

/** Adds the buttons that save it to a figure that Python drew. */
export function addSaving(element) {
  const image = element.querySelector("img");
  const buttons = saveButtons(image.alt, async () => (await fetch(image.src)).text());
  element.append(html("div", { class: "tools" }, buttons));
}

/** Returns SVG text. */
export function text(x, y, content, attributes = {}) {
  return svg("text", { x: x.toFixed(1), y: y.toFixed(1), class: "ink", fill: "#1d2433", ...attributes }, content);
}

/** Returns SVG text that is small and grey, for keys and axes. */
export function smallText(x, y, content, anchor = "start") {
  return text(x, y, content, { class: "quiet", fill: "#5b6577", "font-size": 11, "text-anchor": anchor });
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

function saveButtons(name, source) {
  const fileName = name.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-");
  const button = (format, convert) => {
    const onclick = async () => download(`${fileName}.${format.toLowerCase()}`, await convert(await source()));
    return html("button", { onclick, "aria-label": `Save “${name}” as ${format}` }, format);
  };
  return [button("SVG", svgUrl), button("PNG", pngUrl)];
}

const svgUrl = (source) => `data:image/svg+xml,${encodeURIComponent(source)}`;

async function pngUrl(source) {
  const image = html("img", { src: svgUrl(source) });
  await image.decode();
  const canvas = html("canvas", { width: PNG_SCALE * image.width, height: PNG_SCALE * image.height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL();
}

async function download(fileName, dataUrl) {
  const href = URL.createObjectURL(await (await fetch(dataUrl)).blob()); // browsers refuse a long link
  html("a", { href, download: fileName }).click();
}
