// The map of all blocks. Its settings in the address: `colour`, `map` (large or not), and `camera` (zoom, x and y).

import { go, numbers, opening, record, view } from "address.js";
import { GREY, categoryColour } from "colours.js";
import { allBlocks, index } from "data.js";
import { byId, clamp, fill, html, keepingFocus, menu, shownAlone, svg, visible } from "dom.js";
import { figure, rule, smallText } from "figure.js";
import { dot, dots, fit, labels, ring } from "marks.js";
import { interact, pointerIn } from "pointer.js";

const MOST_ZOOM = 60;
const DISTRICTS_FROM = 550; // small regions are named once the whole map is this many pixels high
const NAMED_BLOCKS = 60; // blocks are named when no more than these are in sight
const RINGED_HITS = 300; // more would hide the map, so they only keep their colour

const placeOf = (block) => [index.x[block], index.y[block]];
const mapped = allBlocks.filter((block) => index.regionOf[block] >= 0);
const mappedPlaces = mapped.map(placeOf);
const home = [1, ...fit(mappedPlaces, 1, 1, 0).middle];

let marked = { open: null, neighbours: [], hits: null };
let camera = home;
let pixels = []; // of each block that is in sight
let frame = { width: 1, height: 1, scale: 1 };

const zoomButton = (text, label, factor) => html("button", { onclick: () => zoom(factor), "aria-label": label }, text);
const settings = html("span", { class: "controls" });
const { element, drawing, redraw } = figure("Map of blocks", draw, settings, zoomButton("+", "Zoom in", 2), zoomButton("−", "Zoom out", 0.5));
drawing.id = "map";
byId("map-card").prepend(element);

/** Redraws the map, with the `open` block, its `neighbours` and the list's `hits`, if any, marked. */
export function showMap(marks) {
  marked = marks;
  const [magnified, x, y] = numbers("camera", home);
  camera = [clamp(magnified, 1, MOST_ZOOM), x, y];
  const colours = [["", "regions"], ["domain", "domains"]];
  const isLarge = "map" in view();
  keepingFocus(settings, () =>
    fill(
      settings,
      index.domains.length > 0 && menu("Colour", colours, view().colour ?? "", (colour) => go({ colour })),
      html("button", { onclick: () => go({ map: isLarge ? null : "large" }) }, isLarge ? "Shrink" : "Enlarge"),
    ),
  );
  byId("blocks-tab").classList.toggle("large-map", isLarge);
  redraw();
}

function draw(width) {
  const height = Math.round("map" in view() ? Math.min(width, innerHeight - 210) : clamp(0.33 * innerHeight, 200, 0.9 * width));
  const [magnified, x, y] = camera;
  const scale = magnified * fit(mappedPlaces, width, height, 8).scale;
  frame = { width, height, scale };
  const toPixels = (place) => [width / 2 + scale * (place[0] - x), height / 2 - scale * (place[1] - y)];
  const isInSight = ([left, top]) => left >= 0 && left <= width && top >= 0 && top <= height;
  const inSight = mapped.filter((block) => isInSight(toPixels(placeOf(block))));
  pixels = [];
  for (const block of inSight) pixels[block] = toPixels(placeOf(block));

  const isByDomain = view().colour === "domain";
  const categories = isByDomain ? index.domainOf : index.regionOf;
  const radius = clamp(0.22 * height * Math.sqrt(magnified / mapped.length), 0.6, 4.5);
  const layer = (blocks, opacity) =>
    [...Map.groupBy(blocks, (block) => categories[block])]
      .sort(([a], [b]) => a - b)
      .map(([category, members]) => dots(members.map((block) => pixels[block]), radius, categoryColour(category), category < 0 ? opacity / 2 : opacity));
  const hits = marked.hits?.filter((block) => pixels[block]) ?? [];
  const ringed = hits.length > RINGED_HITS ? [] : hits;

  const open = pixels[marked.open];
  const near = marked.neighbours.map((block) => pixels[block]).filter(Boolean);
  const named = inSight.length <= NAMED_BLOCKS && magnified > 1 ? blockNames(inSight) : regionNames(magnified, toPixels);
  const wanted = named.filter(({ place }) => isInSight(place));
  const legend = key(isByDomain, width, height + 14);
  const children = [
    layer(inSight, marked.hits ? 0.4 : 0.85),
    layer(hits, 1),
    ringed.map((block) => ring(pixels[block], radius + 1.5, 0.8)),
    open && near.map((place) => rule([open, place])),
    near.map((place) => diamond(place)),
    open && ring(open, radius + 6, 2.5),
    labels(wanted, width, height, [[0, 0], [0, -14], [0, 14]], open ? [open] : []),
    legend.children,
  ];
  return { height: legend.bottom, children };
}

function diamond([x, y]) {
  return svg("path", { d: `M${x - 4} ${y}l4 -4l4 4l-4 4z`, fill: "none", class: "outline", stroke: "#1d2433", "stroke-width": 1.3 });
}

function regionNames(magnified, toPixels) {
  const label = (style) => (region) => ({ text: visible(region.name), place: toPixels([region.x, region.y]), ...style });
  const districts = magnified * frame.height >= DISTRICTS_FROM ? index.districts : [];
  return [...index.regions.map(label({ size: districts.length ? 13 : 11, weight: 700 })), ...districts.map(label({ size: 11, room: 16 }))];
}

function blockNames(blocks) {
  const active = blocks.filter((block) => index.tokens[block].length);
  return active.map((block) => ({ text: shownAlone(index.tokens[block][0]), place: [pixels[block][0], pixels[block][1] - 11], size: 11 }));
}

/** Returns the key's `children`, set in lines under the map, and the height at its `bottom`. */
function key(isByDomain, width, top) {
  const items = [["open block", (place) => ring(place, 5, 2.5)], ["its neighbours", diamond]];
  if (marked.hits) items.push(["in the list", (place) => [dot(place, 2.5, GREY), ring(place, 4, 0.8)]]);
  const domains = isByDomain ? index.domains.slice(0, index.palette.length) : [];
  items.push(...domains.map((name, number) => [visible(name), (place) => dot(place, 4, categoryColour(number))]));
  let x = 8;
  let y = top;
  const children = items.map(([name, symbol]) => {
    const length = 26 + 5.8 * name.length;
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

function move(right, down) {
  camera = [camera[0], camera[1] - right / frame.scale, camera[2] + down / frame.scale];
  redraw();
}

/** Zooms, and keeps still the point at some pixels. By default that is the open block, or else the middle. */
function zoom(factor, [left, top] = pixels[marked.open] ?? [frame.width / 2, frame.height / 2]) {
  const [before, x, y] = camera;
  const after = clamp(before * factor, 1, MOST_ZOOM);
  const shift = (1 - before / after) / frame.scale;
  camera = after === 1 ? home : [after, x + shift * (left - frame.width / 2), y - shift * (top - frame.height / 2)];
  redraw();
  save();
}

function save() {
  record({ camera: camera === home ? null : [camera[0].toFixed(2), Math.round(camera[1]), Math.round(camera[2])] });
}

interact(drawing, {
  places: () => pixels,
  describe: (block) => `${block}: ${index.descriptions[block]?.text ?? index.tokens[block].map(shownAlone).join(" · ")}`,
  pick: (block) => go(opening(block)),
  move,
  settle: save,
  keys: { "+": () => zoom(2), "=": () => zoom(2), "-": () => zoom(0.5) },
});
drawing.onwheel = (event) => {
  event.preventDefault();
  zoom(Math.exp(-event.deltaY / 400), pointerIn(drawing, event));
};
