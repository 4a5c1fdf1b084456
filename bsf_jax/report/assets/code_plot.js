// Draws a sample of a block's codes. Every point is where it lies: the view is a projection, and always holds them all.
//
// Its settings in the address: `axes` (across, up and in depth), `turn` (two angles in degrees), `lengths` and `point`.

import { blockSettings, numbers, record, view } from "address.js";
import { GREY, useColour, wheelColour } from "colours.js";
import { index, isImages, tokenNoun } from "data.js";
import { byId, count, fill, html, keepingFocus, menu, note, percent, shownAlone, significant, sum, svg } from "dom.js";
import { figure, rule, ticks } from "figure.js";
import { AROUND, dot, fit, labels, ring } from "marks.js";
import { interact } from "pointer.js";
import { soughtText } from "search.js";
import { smallText, wrapped } from "text.js";

const MAIN_NAMES = 16;
const MOST_NAMES = 120; // the others are named only where there is plenty of room
const DEGREES_PER_PIXEL = 0.5;
const hasPassage = (use) => use.place >= 0;
const radiusOf = (strength) => 1.3 + 3.7 * strength;

/** Returns the plot with its controls. `showUse(use)` is called with the point that is picked. */
export function codePlot(block, page, showUse) {
  const axisCount = page.centre.length;
  const hasDirections = axisCount > 1;
  const weakestFirst = page.points.toSorted((a, b) => a.strength - b.strength);
  const flat = [0, 1, 2].map((axis) => axis % axisCount);
  const given = numbers("axes", flat.map((axis) => axis + 1)).map((axis) => axis - 1);
  const state = {
    axes: given.every((axis) => axis in page.centre) && new Set(given).size === new Set(flat).size ? given : flat,
    turn: numbers("turn", [0, 0]),
    hasLengths: "lengths" in view(),
    picked: weakestFirst.find((_, i) => `${i}` === view().point),
  };
  let places = [];
  const readable = weakestFirst.filter(hasPassage);
  const hasFaintPoints = readable.length > 0 && readable.length < weakestFirst.length;
  const opacityOf = (use) => (hasFaintPoints && !hasPassage(use) ? 0.35 : 0.8);
  const sample = [
    `Each point is one ${tokenNoun}. `,
    page.points.length < index.uses[block] && `These are ${page.points.length} of ${count(index.uses[block])}, with strong and quoted ones favoured. `,
    hasFaintPoints && `The report holds no ${isImages ? "picture" : "passage"} for the faint ones. `,
  ].filter(Boolean).join("");

  const { element, drawing, redraw } = figure(`Codes of block ${block}`, (width) => {
    const plot = hasDirections ? directions(page, weakestFirst, state, width) : strengths(block, page, weakestFirst, width);
    places = plot.places;
    const points = weakestFirst.map((use, i) => dot(places[i], radiusOf(use.strength), useColour(page, use), opacityOf(use)));
    const picked = state.picked && ring(places[weakestFirst.indexOf(state.picked)], 8);
    const children = [plot.below, svg("g", { class: "points" }, points), plot.above, picked];
    const key = `${sample}${picked ? `The ring marks “${shownAlone(state.picked.token)}”.` : ""}`;
    return { height: plot.height, children, title: plot.title && `Codes of block ${block}: ${plot.title}`, key };
  });
  drawing.id = "codes";

  function save() {
    const isFlat = state.turn.every((angle) => angle === 0);
    record({
      axes: `${state.axes}` === `${flat}` ? null : state.axes.map((axis) => axis + 1),
      turn: isFlat ? null : state.turn.map(Math.round),
      lengths: state.hasLengths ? 1 : null,
      point: state.picked ? weakestFirst.indexOf(state.picked) : null,
    });
    byId("block").dataset.shows = blockSettings();
  }

  function change(changes) {
    Object.assign(state, changes);
    save();
    redraw();
  }

  function pick(use) {
    change({ picked: use });
    showUse(use);
  }

  /** Picks a weaker or a stronger point. It skips those with no passage, unless none has one. */
  function step(by) {
    const uses = readable.length ? readable : weakestFirst;
    pick(uses.at((Math.max(uses.indexOf(state.picked), 0) + by) % uses.length));
  }

  function move(right, down) {
    if (axisCount < 3) return;
    state.turn = [state.turn[0] + DEGREES_PER_PIXEL * right, state.turn[1] + DEGREES_PER_PIXEL * down];
    redraw();
  }

  const describe = (i) => `“${shownAlone(weakestFirst[i].token)}” at ${percent(weakestFirst[i].strength)} of the peak`;
  const keys = { n: () => step(-1), p: () => step(1) };
  const favoured = () => places.map((place, i) => hasPassage(weakestFirst[i]) && place);
  interact(drawing, { places: () => places, favoured, describe, pick: (i) => pick(weakestFirst[i]), move, settle: save, keys });
  if (state.picked) showUse(state.picked);

  const caption = note(
    sample,
    hasDirections && "Directions vary most along axis 1, and then along axis 2. ",
    axisCount > 2 && "Drag, or use the arrow keys, to turn the block. ",
    readable.length > 0 && "Click a point, or press N or P, to see where it is from.",
  );
  return [element, hasDirections && controls(state, flat, axisCount, change), caption];
}

function controls(state, flat, axisCount, change) {
  const element = html("div", { class: "controls" });
  const options = Array.from({ length: axisCount }, (_, axis) => [axis, `${axis + 1}`]);

  function set(changes) {
    change(changes);
    keepingFocus(element, show);
  }

  /** Choosing an axis that is in use swaps the two, so that the three stay at right angles. */
  function choose(slot, axis) {
    const axes = state.axes.map((other) => (other === axis ? state.axes[slot] : other)).with(slot, axis);
    set({ axes, turn: [0, 0] });
  }

  function show() {
    const slots = ["Axis across", "up", "in depth"].slice(0, axisCount);
    const kinds = [["", "directions"], [1, "whole codes"]];
    fill(
      element,
      menu("Show", kinds, state.hasLengths ? 1 : "", (value) => set({ hasLengths: Boolean(value) })),
      slots.map((name, slot) => menu(name, options, state.axes[slot], (value) => choose(slot, Number(value)))),
      html("button", { onclick: () => set({ axes: flat, turn: [0, 0], hasLengths: false }) }, "Reset"),
    );
  }
  show();
  return element;
}

/** Projects a vector on the block's axes onto the screen, after turning it about the vertical and then the horizontal. */
function project(vector, { axes, turn }) {
  const [x, y, z] = axes.map((axis) => vector[axis]);
  const [yaw, pitch] = turn.map((degrees) => (degrees * Math.PI) / 180);
  const depth = z * Math.cos(yaw) - x * Math.sin(yaw);
  return [x * Math.cos(yaw) + z * Math.sin(yaw), y * Math.cos(pitch) - depth * Math.sin(pitch)];
}

/** Lays out the codes of a block that has two dimensions or more. */
function directions(page, uses, state, width) {
  const height = Math.min(0.85 * width, 440, Math.max(0.45 * innerHeight, 220));
  const projected = uses.map((use) => {
    const length = state.hasLengths ? use.strength : 1;
    return project(use.offsets.map((offset, axis) => length * (offset + page.centre[axis])), state);
  });
  const toPixels = fit(state.hasLengths ? [[0, 0], ...projected] : projected, width, height, 18);
  const places = projected.map(toPixels);
  const origin = state.hasLengths && [ring(toPixels([0, 0]), 3, 1), labels([{ text: "0", place: toPixels([0, 0]) }], width, height, AROUND)];
  const names = labels(tokenLabels(uses, places), width, height, [[0, -10], [0, 11]]);
  const legend = key(page, state, width, height + 32);
  const lines = wrapped(shares(page, state), width, 11).map((line, i) => smallText(width / 2, height + 72 + 14 * i, line, "middle"));
  const [across, up] = state.axes.map((axis) => axis + 1);
  const turned = state.turn.some(Boolean) ? `, turned ${state.turn.map(Math.round).join("° and ")}°` : "";
  const title = `${state.hasLengths ? "whole codes" : "directions"} on axes ${across} and ${up}${turned}`;
  return { places, height: height + 64 + 14 * lines.length, below: origin, above: [names, legend, lines], title };
}

/** Says how much of the block the plane on the screen holds. */
function shares(page, state) {
  const onScreen = page.centre.map((_, axis) => project(unit(page, axis), state));
  const overlap = (a, b) => onScreen[a][0] * onScreen[b][0] + onScreen[a][1] * onScreen[b][1];
  const energy = sum(page.moments.flatMap((row, a) => row.map((moment, b) => moment * overlap(a, b))));
  const variation = sum(page.variations.map((share, axis) => share * overlap(axis, axis)));
  const whole = (share) => (share < 0.005 ? "under 1%" : `${Math.min(Math.round(100 * share), 100)}%`);
  return `This view holds ${whole(variation)} of the variation in direction, and ${whole(energy)} of the energy.`;
}

const unit = (page, axis) => page.centre.map((_, other) => Number(other === axis));

/** Names the sought word and the main tokens, each at its own point that lies nearest to the middle of its points. */
function tokenLabels(uses, places) {
  const groups = [...Map.groupBy(uses.keys(), (i) => shownAlone(uses[i].token))];
  const mass = (i) => (uses[i].strength + 0.01) ** 4;
  const weight = (members) => sum(members.map(mass));
  const sought = soughtText(view().search ?? "");
  const priority = ([token, members]) => (token.toLowerCase() === sought ? Number.MAX_VALUE : weight(members));
  groups.sort((a, b) => priority(b) - priority(a));
  return groups.slice(0, MOST_NAMES).map(([text, members], rank) => {
    const middle = [0, 1].map((axis) => sum(members.map((i) => places[i][axis] * mass(i))) / weight(members));
    const distance = (i) => Math.hypot(places[i][0] - middle[0], places[i][1] - middle[1]);
    const place = places[members.toSorted((a, b) => distance(a) - distance(b))[0]];
    return rank < MAIN_NAMES ? { text, place, weight: 600 } : { text, place, size: 11, room: 14 };
  });
}

/** Says which way the axes point, and what hue and size mean. */
function key(page, state, width, y) {
  const compass = [...new Set(state.axes)].map((axis) => {
    const [right, up] = project(unit(page, axis), state);
    if (Math.hypot(right, up) < 0.2) return null; // it points at the reader
    return [rule([[30, y], [30 + 17 * right, y - 17 * up]]), smallText(30 + 24 * right, y - 24 * up + 4, `${axis + 1}`, "middle")];
  });
  const hueX = width / 2 - 78;
  const wheel = Array.from({ length: 12 }, (_, i) => (i * Math.PI) / 6).map((angle) =>
    dot([hueX + 11 * Math.cos(angle), y - 11 * Math.sin(angle)], 3.4, wheelColour(angle)),
  );
  const sizeX = width - 108;
  const sizes = [0.1, 0.5, 1].map((strength, i) => dot([sizeX + 12 * i, y], radiusOf(strength), GREY));
  const hueText = [smallText(hueX + 21, y - 2, "Hue: direction"), smallText(hueX + 21, y + 11, "on axes 1 and 2")];
  return [compass, wheel, hueText, sizes, smallText(sizeX + 35, y + 4, "Size: strength")];
}

/** Lays out the codes of a block that has one dimension, and so no direction: a row for each of its main tokens. */
function strengths(block, page, uses, width) {
  const tokens = page.main.tokens.filter((token) => uses.some((use) => use.token === token));
  const rows = [...tokens.map(shownAlone), "others"];
  const left = 96;
  const rowHeight = 24;
  const bottom = rowHeight * rows.length;
  const peak = index.peaks[block];
  const xOf = (strength) => left + (width - left - 14) * strength;
  const places = uses.map((use, i) => {
    const row = tokens.includes(use.token) ? tokens.indexOf(use.token) : tokens.length;
    const jitter = (i * 0.618) % 1;
    return [xOf(use.strength), rowHeight * (row + 0.2 + 0.6 * jitter)];
  });
  const names = rows.map((name, row) => smallText(left - 8, rowHeight * (row + 0.5) + 4, [...name].slice(0, 14).join(""), "end"));
  const scale = ticks(0, peak || 1).map((tick) => smallText(xOf(tick / (peak || 1)), bottom + 16, significant(tick), "middle"));
  const frame = rule([[left, 0], [left, bottom + 2], [width - 14, bottom + 2]]);
  return { places, height: bottom + 36, below: [frame, names, scale, smallText(xOf(0.5), bottom + 31, "Strength", "middle")] };
}
