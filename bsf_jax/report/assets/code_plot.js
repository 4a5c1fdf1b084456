// Draws a sample of a block's codes. Every point is where it lies: the view is a projection, and always holds them all.
//
// Its settings: `axes` (across, up and in depth), `turn` (two angles in degrees), `lengths` and `point`.

import { dropping, numbers, preview, record, view } from "address.js";
import { GREY, useColour, wheelColour } from "colours.js";
import { labelled, menu, showSettings } from "controls.js";
import { exampleNoun, index, tokenNoun } from "data.js";
import { count, fill, html, note, percent, shownAlone, sum, svg } from "dom.js";
import { pickedExample } from "examples.js";
import { figure, figuresAreDrawn } from "figure.js";
import { dot, fit, labels, ring, rule, smallText } from "marks.js";
import { interact } from "pointer.js";
import { soughtText } from "search.js";
import { strengthsByToken } from "strength_plots.js";

const MAIN_NAMES = 16;
const MOST_NAMES = 120; // the others are named only where there is plenty of room
const DEGREES_PER_PIXEL = 0.5;
const hasPassage = (use) => use.place >= 0;
const radiusOf = (strength) => 1.3 + 3.7 * strength;
const turnInView = () => numbers("turn", [0, 0]);

const ANGLES = [0, 1, 2, 3, 4, 5].map((sixth) => (sixth * Math.PI) / 3);
const hues = ([x, y]) => ANGLES.map((angle) => dot([x + 6 * Math.cos(angle), y - 6 * Math.sin(angle)], 3, wheelColour(angle)));
const sizes = ([x, y]) => [dot([x - 6, y], radiusOf(0.1), GREY), dot([x + 3, y], radiusOf(1), GREY)];
const LEGEND = [["Hue: direction on axes 1 and 2", hues], ["Size: strength", sizes]];

/** Returns the `elements` of the plot and its controls, and `update`, which makes them show the view. */
export function codePlot(block, page) {
  const uses = page.points;
  const axisCount = page.centre.length;
  const readable = uses.filter(hasPassage);
  const hasFaintPoints = readable.length > 0 && readable.length < uses.length;
  const opacityOf = (use) => (hasFaintPoints && !hasPassage(use) ? 0.35 : 0.8);
  const sample = [
    `Each point is one ${tokenNoun}. `,
    uses.length < index.uses[block] && `These are ${uses.length} of ${count(index.uses[block])}, with strong and quoted ones favoured. `,
    hasFaintPoints && `The report holds no ${exampleNoun} for the faint ones. `,
  ].filter(Boolean).join("");
  const pickedUse = () => uses[Number(view().point)];
  let places = [];

  const { element, drawing, redraw } = figure(`Codes of block ${block}`, (width) => {
    const plot = axisCount > 1 ? directions(page, width) : strengthsByToken(block, page, width);
    places = plot.places;
    const points = uses.map((use, i) => dot(places[i], radiusOf(use.strength), useColour(page, use), opacityOf(use)));
    const picked = pickedUse();
    const children = [svg("g", { class: "points" }, points), plot.children, picked && ring(places[uses.indexOf(picked)], 8)];
    const key = picked ? `${sample}The ring marks “${shownAlone(picked.token)}”.` : sample;
    return { ...plot, children, title: `Codes of block ${block}: ${plot.title}`, key };
  });
  drawing.id = "codes";
  const passage = html("div", { id: "picked", "aria-live": "polite" });
  drawing.after(passage);

  const axisOptions = page.centre.map((_, axis) => [axis + 1, axis + 1]);
  const axisMenus = ["Axis across", "up", "in depth"].slice(0, axisCount).map((label, slot) => menu(null, label, axisOptions, () => choose(slot)));
  const lengthsMenu = menu("lengths", "Show", [["", "directions"], [1, "whole codes"]], () => change({ lengths: lengthsMenu.value }));
  const reset = html("button", { onclick: () => change(dropping(["axes", "turn", "lengths"])) }, "Reset");
  let inPassage;

  async function update() {
    showSettings(lengthsMenu);
    axisMenus.forEach((axisMenu, slot) => (axisMenu.value = axesInView(page)[slot]));
    redraw();
    if (inPassage === pickedUse()) return;
    const use = (inPassage = pickedUse());
    const example = use && (await pickedExample(block, page, use));
    if (inPassage !== use) return;
    fill(passage, example);
    await figuresAreDrawn();
    if (use) passage.scrollIntoView({ block: "nearest" });
  }

  function change(changes) {
    record(changes);
    update();
  }

  /** Choosing an axis that is in use swaps the two, so that the three stay at right angles. */
  function choose(slot) {
    const axes = axesInView(page);
    const chosen = Number(axisMenus[slot].value);
    change({ axes: axes.map((axis) => (axis === chosen ? axes[slot] : axis)).with(slot, chosen), turn: null });
  }

  /** Picks a weaker or a stronger point. It skips those with no passage, unless none has one. */
  function step(by) {
    const among = readable.length ? readable : uses;
    change({ point: uses.indexOf(among.at((Math.max(among.indexOf(pickedUse()), 0) + by) % among.length)) });
  }

  interact(drawing, {
    places: () => places,
    favoured: () => places.map((place, i) => hasPassage(uses[i]) && place),
    describe: (i) => `“${shownAlone(uses[i].token)}” at ${percent(uses[i].strength)} of the peak`,
    pick: (point) => change({ point }),
    move(...pixels) {
      if (axisCount > 2) preview({ turn: turnInView().map((angle, i) => +(angle + DEGREES_PER_PIXEL * pixels[i]).toFixed(1)) });
      redraw();
    },
    keys: { n: () => step(-1), p: () => step(1) },
  });

  const controls = axisCount > 1 && html("div", { class: "controls" }, [lengthsMenu, ...axisMenus].map(labelled), reset);
  const help = note(
    sample,
    axisCount > 1 && "Directions vary most along axis 1, and then along axis 2. ",
    axisCount > 2 && "Drag, or use the arrow keys, to turn the block. ",
    readable.length > 0 && "Click a point, or press N or P, to see where it is from.",
  );
  return { elements: [element, controls, help], update };
}

/** Returns the axes that point across, up and in depth, counted from 1. A block of two dimensions repeats one. */
function axesInView(page) {
  const usual = [0, 1, 2].map((slot) => 1 + (slot % page.centre.length));
  const given = numbers("axes", usual);
  return given.every((axis) => axis - 1 in page.centre) && new Set(given).size === new Set(usual).size ? given : usual;
}

/** Lays out the codes of a block that has two dimensions or more. */
function directions(page, width) {
  const axes = axesInView(page);
  const turn = turnInView();
  const [yaw, pitch] = turn.map((degrees) => (degrees * Math.PI) / 180);
  const hasLengths = "lengths" in view();

  /** Projects a vector onto the screen, after turning it about the vertical and then about the horizontal. */
  function project(vector) {
    const [x, y, z] = axes.map((axis) => vector[axis - 1]);
    const depth = z * Math.cos(yaw) - x * Math.sin(yaw);
    return [x * Math.cos(yaw) + z * Math.sin(yaw), y * Math.cos(pitch) - depth * Math.sin(pitch)];
  }

  const height = Math.min(0.9 * width, 460, Math.max(0.45 * innerHeight + 20, 240));
  const codeOf = (use) => use.offsets.map((offset, axis) => (hasLengths ? use.strength : 1) * (offset + page.centre[axis]));
  const projected = page.points.map(codeOf).map(project);
  const toPixels = fit(hasLengths ? [[0, 0], ...projected] : projected, width, height - 12, 18);
  const places = projected.map(toPixels);
  const origin = hasLengths ? [{ text: "0", place: toPixels([0, 0]) }] : [];
  const names = labels([...origin, ...tokenLabels(page.points, places)], width, height, [[0, -10], [0, 11]]);

  const onScreen = page.centre.map((_, axis) => project(page.centre.map((_, other) => Number(other === axis))));
  const compass = onScreen.map(([right, up], axis) => {
    const along = (length) => [30 + length * right, height - 30 - length * up];
    const [x, y] = along(24);
    return Math.hypot(right, up) >= 0.2 && [rule([along(0), along(17)]), smallText(x, y + 4, `${axis + 1}`, "middle")];
  });
  const turned = turn.some(Boolean) ? `, turned ${turn.map(Math.round).join("° and ")}°` : "";
  const title = `${hasLengths ? "whole codes" : "directions"} on axes ${axes[0]} and ${axes[1]}${turned}`;
  const children = [origin.map(({ place }) => ring(place, 3, 1)), names, compass];
  return { places, height, children, title, legend: LEGEND, caption: shares(page, onScreen) };
}

/** Says how much of the block the plane on the screen holds. `onScreen` has the projection of each of its axes. */
function shares(page, onScreen) {
  const overlap = (a, b) => onScreen[a][0] * onScreen[b][0] + onScreen[a][1] * onScreen[b][1];
  const energy = sum(page.moments.flatMap((row, a) => row.map((moment, b) => moment * overlap(a, b))));
  const variation = sum(page.variations.map((share, axis) => share * overlap(axis, axis)));
  const whole = (share) => (share < 0.005 ? "under 1%" : `${Math.min(Math.round(100 * share), 100)}%`);
  return `This view holds ${whole(variation)} of the variation in direction, and ${whole(energy)} of the energy.`;
}

/** Names the sought word and the main tokens, each at its strongest point. The points are in order, weakest first. */
function tokenLabels(uses, places) {
  const sought = soughtText(view().search ?? "");
  const weight = ([token, members]) => (token.toLowerCase() === sought ? Number.MAX_VALUE : sum(members.map((i) => uses[i].strength ** 4)));
  const groups = [...Map.groupBy(uses.keys(), (i) => shownAlone(uses[i].token))].sort((a, b) => weight(b) - weight(a));
  return groups.slice(0, MOST_NAMES).map(([text, members], rank) => {
    const place = places[members.at(-1)];
    return rank < MAIN_NAMES ? { text, place, weight: 600 } : { text, place, size: 11, room: 14 };
  });
}
