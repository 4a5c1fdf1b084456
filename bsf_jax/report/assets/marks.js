// What drawings are made of: a scale, dots, lines, text and labels. All places are in pixels.

import { clamp, svg } from "dom.js";

export const FONT = "Helvetica, Arial, sans-serif";
export const INK = "currentColor"; // which is black in a saved file
const LONGEST_LABEL = 26;
export const QUIET = { class: "quiet", fill: "#5b6577", "font-size": 11 };
const ruler = document.createElement("canvas").getContext("2d");

/** Returns a function from [x, y] to pixels, which fits all the places in the box at one scale for both axes. */
export function fit(places, width, height, margin) {
  const low = [0, 1].map((axis) => places.reduce((least, place) => Math.min(least, place[axis]), Infinity));
  const high = [0, 1].map((axis) => places.reduce((most, place) => Math.max(most, place[axis]), -Infinity));
  const spans = [0, 1].map((axis) => Math.max(high[axis] - low[axis], 1e-6));
  const scale = Math.min((width - 2 * margin) / spans[0], (height - 2 * margin) / spans[1]);
  const middle = [0, 1].map((axis) => (low[axis] + high[axis]) / 2);
  const toPixels = ([x, y]) => [width / 2 + scale * (x - middle[0]), height / 2 - scale * (y - middle[1])];
  return Object.assign(toPixels, { scale, middle });
}

export const dot = ([x, y], radius, fill, opacity = 1) => svg("circle", { cx: x.toFixed(1), cy: y.toFixed(1), r: radius.toFixed(1), fill, opacity });
export const ring = ([cx, cy], r, thickness = 2) => svg("circle", { cx, cy, r, fill: "none", stroke: INK, "stroke-width": thickness });
/** Returns a thin grey line through some points. */
export const rule = (points) => svg("polyline", { points: points.join(" "), fill: "none", stroke: "#98a0ae", "stroke-opacity": 0.6 });
const text = (x, y, content, style) => svg("text", { x: x.toFixed(1), y: y.toFixed(1), fill: INK, ...style }, content);
export const smallText = (x, y, content, anchor = "start") => text(x, y, content, { ...QUIET, "text-anchor": anchor });

/** Returns the width of some text. */
export function widthOf(content, size, weight = 400) {
  ruler.font = `${weight} ${size}px ${FONT}`;
  return ruler.measureText(content).width;
}

/** Breaks text at its spaces into lines that fit a width. Returns their `height`, and the lines as `children`. */
export function paragraph(content, width, style = QUIET) {
  const lines = [];
  for (const word of content.split(" ").filter(Boolean)) {
    const longer = `${lines.at(-1)} ${word}`;
    if (lines.length && widthOf(longer, style["font-size"], style["font-weight"]) <= width) lines[lines.length - 1] = longer;
    else lines.push(word);
  }
  const x = style["text-anchor"] === "middle" ? width / 2 : 0;
  const lineHeight = style["font-size"] + 4;
  return { height: lineHeight * lines.length, children: lines.map((line, i) => text(x, lineHeight * (i + 1) - 4, line, style)) };
}

/** Puts pieces below each other. Each piece, and the result, has a `height` and `children`. */
export function stacked(...pieces) {
  const stack = { height: 0, children: [] };
  for (const { height, children } of pieces) {
    stack.children.push(svg("g", { transform: `translate(0 ${stack.height})` }, children));
    stack.height += height;
  }
  return stack;
}

/** Offsets to try for a label that may stand apart from its point, nearest first. */
export const AROUND = [12, 22, 34, 48, 64].flatMap((radius) =>
  [6, 2, 0, 4, 7, 5, 1, 3].map((eighth) => [1.6 * radius * Math.cos((eighth * Math.PI) / 4), radius * Math.sin((eighth * Math.PI) / 4)]),
);

/**
 * Returns labels, each at the first of `offsets` from its place where it covers no earlier label and no obstacle.
 * A label that finds no room is left out. Each of `wanted` is { text, place, size, weight, room }, where `room` is the
 * space in pixels that it needs around it.
 */
export function labels(wanted, width, height, offsets = [[0, 0]], obstacles = []) {
  const taken = obstacles.map(([x, y]) => ({ x, y, halfWidth: 4, halfHeight: 4 }));
  const gap = (a, b) => Math.max(Math.abs(a.x - b.x) - a.halfWidth - b.halfWidth, Math.abs(a.y - b.y) - a.halfHeight - b.halfHeight);
  return wanted.map(({ text: whole, place, size = 12, weight = 400, room = 0 }) => {
    const letters = [...whole];
    const content = letters.length > LONGEST_LABEL ? `${letters.slice(0, LONGEST_LABEL - 1).join("")}…` : whole;
    const halfWidth = widthOf(content, size, weight) / 2 + 2;
    const halfHeight = size / 2 + 1;
    const boxes = offsets.map(([right, down]) => ({
      x: clamp(place[0] + right, halfWidth, width - halfWidth),
      y: clamp(place[1] + down, halfHeight, height - halfHeight),
      halfWidth,
      halfHeight,
    }));
    const box = boxes.find((candidate) => taken.every((other) => gap(candidate, other) >= room));
    if (!box) return null;
    taken.push(box);
    const edge = [clamp(place[0], box.x - halfWidth, box.x + halfWidth), clamp(place[1], box.y - halfHeight, box.y + halfHeight)];
    const needsLeader = Math.hypot(edge[0] - place[0], edge[1] - place[1]) > 9;
    const style = { "font-size": size, "font-weight": weight, "text-anchor": "middle" };
    const halo = { class: "halo", stroke: "white", fill: "white", "stroke-width": 3, "stroke-linejoin": "round", opacity: 0.85 };
    const baseline = box.y + 0.35 * size;
    return [needsLeader && rule([place, edge]), text(box.x, baseline, content, { ...style, ...halo }), text(box.x, baseline, content, style)];
  });
}
