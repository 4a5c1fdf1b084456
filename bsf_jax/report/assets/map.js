// The map of all blocks. Its settings: `colour`, `map` (large or not), and `camera` (zoom, x and y).

import { go, numbers, opening, preview, record, view } from "address.js";
import { COLOURED_DOMAINS, GREY, domainColour, regionColour } from "colours.js";
import { labelled, menu, setter, showSettings } from "controls.js";
import { allBlocks, index } from "data.js";
import { byId, clamp, html, shownAlone, significant, svg, visible } from "dom.js";
import { figure } from "figure.js";
import { INK, dot, fit, labels, ring, rule, smallText } from "marks.js";
import { interact, nearestTo, pointerIn } from "pointer.js";

const MOST_ZOOM = 60;
const DISTRICTS_FROM = 550; // small regions are named once the whole map is this many pixels high
const NAMED_BLOCKS = 60; // blocks are named when no more than these are in sight
const RINGED_HITS = 300; // more would hide the map, so they only keep their colour
const DOMAIN = index.domainsAreModelLabelled ? "model-labelled domain" : "domain of the documents";
const NAMES = `A region has a letter, and is named by any token, kind of token or ${DOMAIN} that a fifth of its blocks share.`;

const mapped = allBlocks.filter((block) => index.regionOf[block] >= 0);
const placesOf = (blocks) => blocks.map((block) => index.places[block]);
const whole = fit(placesOf(mapped), 1, 1, 0);
const home = [1, ...whole.middle];
let marked = { open: null, neighbours: [], selection: {} };
let pixels = []; // of each block that is in sight
let frame = { middle: [0, 0], scale: 1 };

const colourMenu = menu("colour", "Colour", [["", "regions"], ...(index.domains.length ? [["domain", "domains"]] : [])]);
const enlarge = html("button", { name: "map", onclick: setter() });
const zoomButton = (text, label, factor) => html("button", { onclick: () => zoom(factor), "aria-label": label }, text);
const settings = html("span", { class: "controls" }, index.domains.length > 0 && labelled(colourMenu), enlarge);
const { element, drawing, redraw } = figure("Map of blocks", draw, settings, zoomButton("+", "Zoom in", 2), zoomButton("−", "Zoom out", 0.5));
drawing.id = "map";
byId("map-card").append(element, html("p", { class: "note", title: NAMES }, "Near blocks share a subspace. Shared traits name the regions."));

/** Redraws the map, and marks the `open` block, its `neighbours`, and the list's `selection` if that is not all blocks. */
export function showMap(open, neighbours, selection) {
  marked = { open, neighbours, selection };
  showSettings(colourMenu);
  document.body.dataset.colour = colourMenu.value;
  const isLarge = byId("blocks-tab").classList.toggle("large-map", "map" in view());
  Object.assign(enlarge, isLarge ? { value: "", textContent: "Shrink" } : { value: "large", textContent: "Enlarge" });
  redraw();
}

/** Returns the zoom and the middle of the map. Until the reader moves it, it frames the list's region, or else all. */
function camera() {
  const chosen = view().region;
  const region = chosen && fit(placesOf(mapped.filter((block) => `${index.regionOf[block]}` === chosen)), 1, 1, 0.1);
  const [magnified, x, y] = numbers("camera", region ? [region.scale / whole.scale, ...region.middle] : home);
  return [clamp(magnified, 1, MOST_ZOOM), x, y];
}

function draw(width) {
  const height = Math.round("map" in view() ? Math.min(width, innerHeight - 220) : clamp(0.28 * innerHeight, 170, 0.9 * width));
  const [magnified, x, y] = camera();
  const scale = magnified * fit(placesOf(mapped), width, height, 8).scale;
  frame = { middle: [width / 2, height / 2], scale };
  const toPixels = (place) => [width / 2 + scale * (place[0] - x), height / 2 - scale * (place[1] - y)];
  const isInSight = ([left, top]) => left >= 0 && left <= width && top >= 0 && top <= height;
  const inSight = mapped.filter((block) => isInSight(toPixels(index.places[block])));
  pixels = [];
  for (const block of inSight) pixels[block] = toPixels(index.places[block]);

  const { blocks: listed, inWords } = marked.selection;
  const hits = inWords ? listed.filter((block) => pixels[block]) : [];
  const ringed = hits.length > RINGED_HITS ? [] : hits;
  const open = pixels[marked.open];
  const near = marked.neighbours.map((block) => pixels[block]).filter(Boolean);
  const radius = clamp(0.22 * height * Math.sqrt(magnified / mapped.length), 0.6, 4.5);
  const named = inSight.length <= NAMED_BLOCKS && magnified > 1 ? blockNames(inSight) : regionNames(magnified * height, toPixels);
  const children = [
    dots(inSight, radius, inWords ? 0.4 : 0.85),
    dots(hits, radius, 1),
    ringed.map((block) => ring(pixels[block], radius + 1.5, 0.8)),
    open && near.map((place) => rule([open, place])),
    near.map(diamond),
    open && ring(open, radius + 6, 2.5),
    labels(named.filter(({ place }) => isInSight(place)), width, height, [[0, 0], [0, -14], [0, 14]], open ? [open] : []),
    crosshair(...frame.middle),
  ];
  const legend = [
    open && [`block ${marked.open}`, (place) => ring(place, 5, 2.5)],
    near.length > 0 && [open ? "its neighbours" : `neighbours of block ${marked.open}`, diamond],
    ringed.length > 0 && ["in the list", (place) => ring(place, 4, 0.8)],
    inWords !== "" && ["pale: not in the list", manyColours(0.4)],
    ...(colourMenu.value ? domainLegend() : [["colour: region", manyColours(1)]]),
  ].filter(Boolean);
  const title = [
    `Map of blocks by ${colourMenu.value ? DOMAIN : "region"}`,
    marked.open !== null && `with block ${marked.open}`,
    inWords && `for ${inWords}`,
    magnified > 1 && `enlarged ${significant(magnified, 2)} times`,
  ].filter(Boolean).join(", ");
  return { height, children, legend, title, key: `Each dot is a block, and near blocks share a subspace. ${NAMES}` };
}

/** Returns the dots of some blocks as one path for each colour, which draws far faster than an element for each. */
function dots(blocks, radius, opacity) {
  const [categories, colourOf] = colourMenu.value ? [index.domainOf, domainColour] : [index.regionOf, regionColour];
  const cap = radius < 1 ? "square" : "round"; // squares draw faster, and look the same at that size
  const pen = { "stroke-width": 2 * radius, "stroke-linecap": cap };
  return [...Map.groupBy(blocks, (block) => categories[block])].sort(([a], [b]) => a - b).map(([category, members]) => {
    const d = members.map((block) => `M${pixels[block][0].toFixed(1)} ${pixels[block][1].toFixed(1)}h.01`).join("");
    return svg("path", { d, ...pen, stroke: colourOf(category), "stroke-opacity": category < 0 ? opacity / 2 : opacity });
  });
}

const diamond = ([x, y]) => svg("path", { d: `M${x - 4} ${y}l4 -4l4 4l-4 4z`, fill: "none", stroke: INK, "stroke-width": 1.3 });
const manyColours = (opacity) => ([x, y]) => [[-3, 2], [3, 2], [0, -3]].map(([right, down], i) => dot([x + right, y + down], 2.4, index.palette[i], opacity));

/** Marks the middle, whose block Enter opens. page.css shows it while the keyboard works the map. */
function crosshair(x, y) {
  const cross = svg("path", { d: `M${x - 9} ${y}h18M${x} ${y - 9}v18`, stroke: INK });
  return svg("g", { class: "crosshair", display: "none" }, cross, smallText(4, 12, "Enter opens the block at the cross"));
}

function domainLegend() {
  const coloured = (name, colour, opacity = 1) => [visible(name), (place) => dot(place, 4, colour, opacity)];
  return [
    ...index.domains.slice(0, COLOURED_DOMAINS).map((name, number) => coloured(name, domainColour(number))),
    COLOURED_DOMAINS < index.domains.length && coloured("other domains", domainColour(COLOURED_DOMAINS)),
    mapped.some((block) => index.domainOf[block] < 0) && coloured("no domain", GREY, 0.5),
  ];
}

function regionNames(mapHeight, toPixels) {
  const districts = mapHeight >= DISTRICTS_FROM ? index.districts : [];
  return [
    ...index.regions.map(({ name, place }) => ({ text: visible(name), place: toPixels(place), size: districts.length ? 13 : 11, weight: 700 })),
    ...districts.map(({ trait, place }) => ({ text: visible(trait), place: toPixels(place), size: 11, room: 16 })),
  ];
}

function blockNames(blocks) {
  const active = blocks.filter((block) => index.tokens[block].length);
  return active.map((block) => ({ text: shownAlone(index.tokens[block][0]), place: [pixels[block][0], pixels[block][1] - 11], size: 11 }));
}

/** Multiplies the zoom, and moves the map by some pixels. */
function moveCamera(factor, right, down) {
  const [magnified, x, y] = camera();
  preview({ camera: [magnified * factor, x - right / frame.scale, y + down / frame.scale].map((value) => +value.toFixed(2)) });
  redraw();
}

/** Zooms, and keeps still the point at some pixels. Zoomed out in full, the map goes back to its middle. */
function zoom(wanted, [left, top] = frame.middle) {
  const [before] = camera();
  const factor = clamp(before * wanted, 1, MOST_ZOOM) / before;
  const shift = 1 / factor - 1;
  moveCamera(factor, shift * (left - frame.middle[0]), shift * (top - frame.middle[1]));
  record(camera()[0] === 1 ? { camera: view().region ? home : null } : {});
  redraw();
}

const open = (block) => block !== null && go(opening(block));
interact(drawing, {
  places: () => pixels,
  describe: (block) => `${block}: ${(!index.areWordLists && index.descriptions[block]?.text) || index.tokens[block].map(shownAlone).join(" · ")}`,
  pick: open,
  move: (right, down) => moveCamera(1, right, down),
  arrowStep: -15, // an arrow moves the cross its own way, so the map moves the other way
  keys: { "+": () => zoom(2), "=": () => zoom(2), "-": () => zoom(0.5), Enter: () => open(nearestTo(frame.middle, pixels)) },
});
drawing.onwheel = (event) => {
  event.preventDefault();
  zoom(Math.exp(-event.deltaY / 400), pointerIn(drawing, event));
};
