// What plots of points are made of: a scale, dots and labels. All places are in pixels.

import { clamp, svg } from "dom.js";
import { rule } from "figure.js";
import { text, widthOf } from "text.js";

const LONGEST_LABEL = 26;

/** Returns the `low` and `high` corners of the box around some [x, y] pairs. */
export function bounds(places) {
  const low = [Infinity, Infinity];
  const high = [-Infinity, -Infinity];
  for (const place of places) {
    for (const axis of [0, 1]) {
      low[axis] = Math.min(low[axis], place[axis]);
      high[axis] = Math.max(high[axis], place[axis]);
    }
  }
  return { low, high };
}

/** Returns a function from [x, y] to pixels, which fits all the places in the box at one scale for both axes. */
export function fit(places, width, height, margin) {
  const { low, high } = bounds(places);
  const spans = [0, 1].map((axis) => Math.max(high[axis] - low[axis], 1e-6));
  const scale = Math.min((width - 2 * margin) / spans[0], (height - 2 * margin) / spans[1]);
  const middle = [0, 1].map((axis) => (low[axis] + high[axis]) / 2);
  const toPixels = ([x, y]) => [width / 2 + scale * (x - middle[0]), height / 2 - scale * (y - middle[1])];
  return Object.assign(toPixels, { scale, middle });
}

/** Returns a dot. */
export function dot([x, y], radius, colour, opacity = 1) {
  return svg("circle", { cx: x.toFixed(1), cy: y.toFixed(1), r: radius.toFixed(1), fill: colour, opacity });
}

/** Returns a ring that picks out a point. */
export function ring([cx, cy], r, thickness = 2) {
  return svg("circle", { cx, cy, r, fill: "none", class: "outline", stroke: "#1d2433", "stroke-width": thickness });
}

/** Returns many equal dots as one element, which draws far faster than an element for each. */
export function dots(places, radius, colour, opacity) {
  const d = places.map(([x, y]) => `M${x.toFixed(1)} ${y.toFixed(1)}h.01`).join("");
  const cap = radius < 1 ? "square" : "round"; // squares draw faster, and look the same at that size
  return svg("path", { d, stroke: colour, "stroke-width": 2 * radius, "stroke-linecap": cap, "stroke-opacity": opacity });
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
