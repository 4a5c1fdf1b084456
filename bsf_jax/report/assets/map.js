// The map of all blocks. Its settings in the address: `colour`, `map` (large or not), and `camera` (zoom, x and y).

import { go, numbers, opening, record, view } from "address.js";
import { COLOURED_DOMAINS, GREY, domainColour, regionColour } from "colours.js";
import { allBlocks, index, regionName } from "data.js";
import { byId, clamp, fill, html, keepingFocus, menu, shownAlone, significant, svg, visible } from "dom.js";
import { figure, rule } from "figure.js";
import { dot, dots, fit, labels, ring } from "marks.js";
import { ARROWS, interact, nearestTo, pointerIn } from "pointer.js";
import { NARROWING, filterInWords } from "selection.js";
import { smallText, widthOf } from "text.js";

const MOST_ZOOM = 60;
const DISTRICTS_FROM = 550; // small regions are named once the whole map is this many pixels high
const NAMED_BLOCKS = 60; // blocks are named when no more than these are in sight
const RINGED_HITS = 300; // more would hide the map, so they only keep their colour

const NAMES = `A region has a letter, and is named by any token, kind of token or ${index.domainsAreModelLabelled ? "model-labelled " : ""}domain that a fifth of its blocks share.`;

const placeOf = (block) => [index.x[block], index.y[block]];
const mapped = allBlocks.filter((block) => index.regionOf[block] >= 0);
const mappedPlaces = mapped.map(placeOf);
const whole = fit(mappedPlaces, 1, 1, 0);
const home = [1, ...whole.middle];
const isByDomain = () => document.body.dataset.colour === "domain";

let marked = { open: null, neighbours: [], hits: null, settings: {} };
let camera = home;
let pixels = []; // of each block that is in sight
let frame = { width: 1, height: 1, scale: 1 };

const zoomButton = (text, label, factor) => html("button", { onclick: () => zoom(factor), "aria-label": label }, text);
const settings = html("span", { class: "controls" });
const { element, drawing, redraw } = figure("Map of blocks", draw, settings, zoomButton("+", "Zoom in", 2), zoomButton("−", "Zoom out", 0.5));
drawing.id = "map";
byId("map-card").append(element, html("p", { class: "note", title: NAMES }, "Near blocks share a subspace. Shared traits name the regions."));

/** Redraws the map, and marks the `open` block, its `neighbours`, and the list's `selection` if that is not all blocks. */
export function showMap({ open, neighbours, selection }) {
  const isNarrowed = selection.found || selection.hidden > 0;
  marked = { open, neighbours, hits: isNarrowed ? selection.blocks : null, settings: selection.settings };
  const [magnified, x, y] = numbers("camera", restingCamera());
  camera = [clamp(magnified, 1, MOST_ZOOM), x, y];
  const colours = [["", "regions"], ["domain", "domains"]];
  const isLarge = "map" in view();
  keepingFocus(settings, () =>
    fill(
      settings,
      index.domains.length > 0 && menu("Colour", colours, isByDomain() ? "domain" : "", (colour) => go({ colour })),
      html("button", { onclick: () => go({ map: isLarge ? null : "large" }) }, isLarge ? "Shrink" : "Enlarge"),
    ),
  );
  byId("blocks-tab").classList.toggle("large-map", isLarge);
  redraw();
}

/** Returns the camera for when the reader has not moved it. It frames the list's region, or else the whole map. */
function restingCamera() {
  if (!marked.settings.region) return home;
  const region = fit(mapped.filter((block) => `${index.regionOf[block]}` === marked.settings.region).map(placeOf), 1, 1, 0.1);
  return [clamp(region.scale / whole.scale, 1, MOST_ZOOM), ...region.middle];
}

function draw(width) {
  const height = Math.round("map" in view() ? Math.min(width, innerHeight - 220) : clamp(0.28 * innerHeight, 170, 0.9 * width));
  const [magnified, x, y] = camera;
  const scale = magnified * fit(mappedPlaces, width, height, 8).scale;
  frame = { width, height, scale };
  const toPixels = (place) => [width / 2 + scale * (place[0] - x), height / 2 - scale * (place[1] - y)];
  const isInSight = ([left, top]) => left >= 0 && left <= width && top >= 0 && top <= height;
  const inSight = mapped.filter((block) => isInSight(toPixels(placeOf(block))));
  pixels = [];
  for (const block of inSight) pixels[block] = toPixels(placeOf(block));

  const [categories, colourOf] = isByDomain() ? [index.domainOf, domainColour] : [index.regionOf, regionColour];
  const radius = clamp(0.22 * height * Math.sqrt(magnified / mapped.length), 0.6, 4.5);
  const layer = (blocks, opacity) =>
    [...Map.groupBy(blocks, (block) => categories[block])]
      .sort(([a], [b]) => a - b)
      .map(([category, members]) => dots(members.map((block) => pixels[block]), radius, colourOf(category), category < 0 ? opacity / 2 : opacity));
  const hits = marked.hits?.filter((block) => pixels[block]) ?? [];
  const ringed = hits.length > RINGED_HITS ? [] : hits;

  const open = pixels[marked.open];
  const near = marked.neighbours.map((block) => pixels[block]).filter(Boolean);
  const named = inSight.length <= NAMED_BLOCKS && magnified > 1 ? blockNames(inSight) : regionNames(magnified, toPixels);
  const wanted = named.filter(({ place }) => isInSight(place));
  const legend = key({ open, near, ringed }, width, height + 14);
  const children = [
    layer(inSight, marked.hits ? 0.4 : 0.85),
    layer(hits, 1),
    ringed.map((block) => ring(pixels[block], radius + 1.5, 0.8)),
    open && near.map((place) => rule([open, place])),
    near.map((place) => diamond(place)),
    open && ring(open, radius + 6, 2.5),
    labels(wanted, width, height, [[0, 0], [0, -14], [0, 14]], open ? [open] : []),
    crosshair(width / 2, height / 2),
    legend.children,
  ];
  return { height: legend.bottom, children, ...wordsForPaper() };
}

/** Returns the title and the key of a saved map. */
function wordsForPaper() {
  const { search, ...others } = marked.settings;
  const filters = NARROWING.filter((name) => others[name]).map((name) => filterInWords(name, others[name]));
  const listed = [search && `search “${search.trim()}”`, ...filters].filter(Boolean).join(", ");
  const zoomed = camera[0] > 1 ? `, enlarged ${significant(camera[0], 2)} times` : "";
  const around = marked.open === null ? "" : `, with block ${marked.open}`;
  const title = `Map of blocks by ${isByDomain() ? "domain" : "region"}${around}${listed && `, for ${listed}`}${zoomed}`;
  const domains = isByDomain() ? ` Domains are ${index.domainsAreModelLabelled ? "model-labelled" : "those of the documents"}.` : "";
  return { title, key: `Each dot is a block, and near blocks share a subspace. ${NAMES}${domains}` };
}

/** Marks the middle, whose block Enter opens. page.css shows it while the keyboard works the map. */
function crosshair(x, y) {
  const cross = svg("path", { d: `M${x - 9} ${y}h18M${x} ${y - 9}v18`, class: "outline" });
  return svg("g", { class: "crosshair", display: "none" }, cross, smallText(4, 12, "Enter opens the block at the cross"));
}

function diamond([x, y]) {
  return svg("path", { d: `M${x - 4} ${y}l4 -4l4 4l-4 4z`, fill: "none", class: "outline", stroke: "#1d2433", "stroke-width": 1.3 });
}

function regionNames(magnified, toPixels) {
  const districts = magnified * frame.height >= DISTRICTS_FROM ? index.districts : [];
  const at = ({ x, y }) => toPixels([x, y]);
  return [
    ...index.regions.map((region, i) => ({ text: visible(regionName(i)), place: at(region), size: districts.length ? 13 : 11, weight: 700 })),
    ...districts.map((district) => ({ text: visible(district.trait), place: at(district), size: 11, room: 16 })),
  ];
}

function blockNames(blocks) {
  const active = blocks.filter((block) => index.tokens[block].length);
  return active.map((block) => ({ text: shownAlone(index.tokens[block][0]), place: [pixels[block][0], pixels[block][1] - 11], size: 11 }));
}

/** Returns the key to each mark that is drawn, as `children` in lines under the map, and the height at its `bottom`. */
function key({ open, near, ringed }, width, top) {
  const coloured = (name, colour, opacity = 1) => [visible(name), (place) => dot(place, 4, colour, opacity)];
  const manyColours = (opacity) => ([x, y]) => [[-3, 2], [3, 2], [0, -3]].map(([right, down], i) => dot([x + right, y + down], 2.4, index.palette[i], opacity));
  const domains = isByDomain() && [
    ...index.domains.slice(0, COLOURED_DOMAINS).map((name, number) => coloured(name, domainColour(number))),
    COLOURED_DOMAINS < index.domains.length && coloured("other domains", domainColour(COLOURED_DOMAINS)),
    mapped.some((block) => index.domainOf[block] < 0) && coloured("no domain", GREY, 0.5),
  ];
  const items = [
    open && [`block ${marked.open}`, (place) => ring(place, 5, 2.5)],
    near.length > 0 && [open ? "its neighbours" : `neighbours of block ${marked.open}`, diamond],
    ringed.length > 0 && ["in the list", (place) => ring(place, 4, 0.8)],
    marked.hits && ["pale: not in the list", manyColours(0.4)],
    ...(domains || [["colour: region", manyColours(1)]]),
  ].filter(Boolean);
  let x = 8;
  let y = top;
  const children = items.map(([name, symbol]) => {
    const length = 24 + widthOf(name, 11);
    if (x + length > width && x > 8) {
      x = 8;
      y += 16;
    }
    const item = [symbol([x, y]), smallText(x + 10, y + 4, name)];
    x += length;
    return item;
  });
  return { children, bottom: y + 10 };
}

const middle = () => [frame.width / 2, frame.height / 2];

function move(right, down) {
  camera = [camera[0], camera[1] - right / frame.scale, camera[2] + down / frame.scale];
  redraw();
}

/** Zooms, and keeps still the point at some pixels. By default that is the middle. */
function zoom(factor, [left, top] = middle()) {
  const [before, x, y] = camera;
  const after = clamp(before * factor, 1, MOST_ZOOM);
  const shift = (1 - before / after) / frame.scale;
  camera = after === 1 ? home : [after, x + shift * (left - frame.width / 2), y - shift * (top - frame.height / 2)];
  redraw();
  save();
}

function save() {
  const isResting = `${camera}` === `${restingCamera()}`;
  record({ camera: isResting ? null : [camera[0].toFixed(2), Math.round(camera[1]), Math.round(camera[2])] });
}

function openMiddle() {
  const block = nearestTo(middle(), pixels);
  if (block !== null) go(opening(block));
}

/** An arrow moves the cross its own way, so the map moves the other way. */
const arrows = Object.entries(ARROWS).map(([name, [right, down]]) => [
  name,
  () => {
    move(-right / 2, -down / 2);
    save();
  },
]);

interact(drawing, {
  places: () => pixels,
  describe: (block) => `${block}: ${(!index.areWordLists && index.descriptions[block]?.text) || index.tokens[block].map(shownAlone).join(" · ")}`,
  pick: (block) => go(opening(block)),
  move,
  settle: save,
  keys: { "+": () => zoom(2), "=": () => zoom(2), "-": () => zoom(0.5), Enter: openMiddle, ...Object.fromEntries(arrows) },
});
drawing.onwheel = (event) => {
  event.preventDefault();
  zoom(Math.exp(-event.deltaY / 400), pointerIn(drawing, event));
};
