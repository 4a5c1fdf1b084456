"use strict";
// Text from the corpus only ever becomes text nodes.
const byId = (id) => document.getElementById(id);
const LISTED = 200;
const parsed = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));
const chunks = new Map();
let index, searchable, current = -1, matches = null;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

async function unpack(id) {
  const bytes = Uint8Array.from(atob(byId(id).textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function pageOf(block) {
  const number = Math.floor(block / index.chunkSize);
  if (!byId(`chunk-${number + 1}`)) await parsed; // until the next has begun, this one may be partly read
  if (!chunks.has(number)) chunks.set(number, unpack(`chunk-${number}`));
  return (await chunks.get(number))[block % index.chunkSize];
}

const visible = (token) => token.replaceAll("\n", "↵");
const colourOf = (domain) => index.palette.at(domain < 0 ? -1 : domain % (index.palette.length - 1));
const hueOf = (x, y) => (index.hasDirections ? (Math.atan2(y, x) * 180) / Math.PI : x < 0 ? 250 : 60);
const shade = (x, y, lightness, alpha) => `oklch(${lightness} 0.17 ${hueOf(x, y)} / ${alpha})`;
const dot = (domain) => make("span", { className: "dot", style: `background: ${colourOf(domain)}` });

function entry(block, remark = "") {
  const tokens = index.tokens[block].map((token) => make("code", {}, visible(token).trim() || "␣"));
  const description = index.descriptions[block]?.description ?? "";
  const parts = [dot(index.domainOf[block]), make("b", {}, block), make("small", {}, remark), ...tokens];
  return make("a", { className: "entry", href: `#block=${block}`, title: description }, ...parts);
}

// A canvas of points in the unit square, which can be hovered over, clicked, dragged and zoomed.
function scatter(canvas, places, { style, label, click, notes = () => [] }) {
  let zoom = 1, left = 0, top = 0, dragged = 0;
  const at = ([x, y]) => [left + zoom * (0.06 + 0.88 * x) * canvas.clientWidth, top + zoom * (0.94 - 0.88 * y) * canvas.clientHeight];
  function draw() {
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    places.forEach((place, i) => {
      const [x, y] = at(place), [colour, radius] = style(i), size = radius * zoom ** 0.4;
      context.fillStyle = colour;
      if (size < 1.5) return context.fillRect(x - size, y - size, 2 * size, 2 * size);
      context.beginPath();
      context.arc(x, y, size, 0, 7);
      context.fill();
    });
    Object.assign(context, { font: "600 12px system-ui", textAlign: "center", fillStyle: "#1d2433", strokeStyle: "white", lineWidth: 3 });
    const taken = [];
    for (const [text, place] of notes()) {
      const [x, y] = at(place), half = context.measureText(text).width / 2;
      if (taken.some(([u, v, other]) => Math.abs(u - x) < half + other + 3 && Math.abs(v - y) < 13)) continue;
      taken.push([x, y, half]);
      context.strokeText(text, x, y - 6);
      context.fillText(text, x, y - 6);
    }
  }
  function nearest(event) {
    let best = -1, least = 14;
    places.forEach((place, i) => {
      const [x, y] = at(place), distance = Math.hypot(x - event.offsetX, y - event.offsetY);
      if (distance < least) [best, least] = [i, distance];
    });
    return best;
  }
  canvas.onpointerdown = () => (dragged = 0);
  canvas.onpointerleave = () => (byId("tip").hidden = true);
  canvas.onpointermove = (event) => {
    if (event.buttons) {
      [left, top, dragged] = [left + event.movementX, top + event.movementY, dragged + Math.hypot(event.movementX, event.movementY)];
      return draw();
    }
    const i = nearest(event), style = `left: ${Math.min(event.clientX + 14, innerWidth - 200)}px; top: ${event.clientY + 14}px`;
    Object.assign(byId("tip"), { hidden: i < 0, textContent: i < 0 ? "" : label(i), style });
  };
  canvas.onclick = (event) => dragged < 4 && nearest(event) >= 0 && click?.(nearest(event));
  canvas.onwheel = click && ((event) => {
    event.preventDefault();
    const factor = Math.max(1 / zoom, Math.exp(-event.deltaY / 400));
    [zoom, left, top] = [zoom * factor, event.offsetX + (left - event.offsetX) * factor, event.offsetY + (top - event.offsetY) * factor];
    if (zoom < 1.001) left = top = 0;
    draw();
  });
  new ResizeObserver(draw).observe(canvas);
  return draw;
}

function codesPlot([tokens, strengths, xs, ys]) {
  const canvas = make("canvas", { id: "codes" });
  const places = xs.map((x, i) => (index.hasDirections ? [0.5 + x / 200, 0.5 + ys[i] / 200] : [Math.abs(x) / 100, (i * 0.618) % 1]));
  const groups = [...Map.groupBy(tokens.keys(), (i) => visible(tokens[i]).trim())];
  const energy = (members) => members.reduce((sum, i) => sum + strengths[i] ** 2, 0);
  const centre = (members) => [0, 1].map((axis) => members.reduce((sum, i) => sum + places[i][axis], 0) / members.length);
  scatter(canvas, places, {
    style: (i) => [shade(xs[i], ys[i], 0.68, 0.75), 1.5 + strengths[i] / 40],
    label: (i) => `“${visible(tokens[i])}” at ${strengths[i]}% of the peak`,
    notes: () => groups.sort((a, b) => energy(b[1]) - energy(a[1])).slice(0, 20).map(([text, members]) => [text, centre(members)]),
  });
  return canvas;
}

function passage([origin, tokens, places, marks]) {
  const parts = tokens.map(visible);
  places.forEach((place, i) => {
    const [strength, x, y] = marks[i], style = `background: ${shade(x, y, 0.78, 0.12 + strength / 115)}`;
    parts[place] = make("span", { style, title: `${strength}% of the peak` }, parts[place]);
  });
  return make("p", { className: "passage", title: origin }, ...parts);
}

async function showBlock(block) {
  current = block;
  const page = await pageOf(block), described = index.descriptions[block];
  if (current !== block) return;
  const facts = [`active on ${((100 * index.uses[block]) / index.tokenCount).toPrecision(2)}% of tokens`, index.domains[index.domainOf[block]]];
  if (index.hasDirections && page.axes) facts.push(`energy along its axes: ${page.axes.join(", ")}%`);
  const score = described?.score == null ? "" : `, scored ${described.score.toFixed(2)}`;
  const plot = page.points ? [make("h4", {}, index.hasDirections ? "Directions of its codes" : "Sizes of its codes"), codesPlot(page.points)] : [];
  const near = page.near[0].map((other, i) => entry(other, `${page.near[1][i]}% `));
  byId("block").replaceChildren(
    make("h3", {}, `Block ${block} `, make("small", {}, facts.filter(Boolean).join(" · "))),
    described ? make("p", {}, described.description, make("small", {}, ` (model-labelled${score})`)) : "",
    make("div", { className: "split" }, make("div", {}, ...plot), make("div", { id: "near" }, make("h4", {}, "Neighbours, by overlap"), ...near)),
    ...page.bands.flatMap(([name, examples]) => [make("h4", {}, name), ...examples.map(passage)]),
  );
}

// A block's own number comes first, then exact tokens by their rank, then parts of tokens and descriptions.
function search(query) {
  searchable ??= index.tokens.map((tokens) => tokens.map((token) => token.trim().toLowerCase()));
  const wanted = query.trim().toLowerCase();
  const rankOf = (block) => {
    const exact = searchable[block].indexOf(wanted);
    if (String(block) === wanted || exact >= 0) return String(block) === wanted ? -1 : exact;
    const texts = [...searchable[block], index.descriptions[block]?.description ?? "", index.domains[index.domainOf[block]] ?? ""];
    return texts.some((text) => text.toLowerCase().includes(wanted)) ? 99 : Infinity;
  };
  const ranks = index.tokens.map((_, block) => (wanted ? rankOf(block) : index.uses[block] ? 0 : Infinity));
  const found = [...ranks.keys()].filter((block) => ranks[block] < Infinity).sort((a, b) => ranks[a] - ranks[b]);
  matches = wanted ? new Set(found) : null;
  byId("count").textContent = `${found.length.toLocaleString("en")} blocks${found.length > LISTED ? `; the first ${LISTED}:` : ""}`;
  byId("results").replaceChildren(...found.slice(0, LISTED).map((block) => entry(block)));
}

async function start() {
  index = await unpack("index");
  const places = index.places.map(([x, y]) => [x / 1000, y / 1000]), radius = Math.max(0.9, Math.min(3, 80 / places.length ** 0.5));
  const drawMap = scatter(byId("map"), places, {
    style: (i) => (i === current ? ["#1d2433", 5] : !matches ? [colourOf(index.domainOf[i]), radius]
      : matches.has(i) ? [index.domainOf[i] < 0 ? "#667085" : colourOf(index.domainOf[i]), radius + 1.5] : ["#d3d6dc55", radius]),
    label: (i) => `${i}: ${index.descriptions[i]?.description ?? index.tokens[i].slice(0, 6).map(visible).join(" ·")}`,
    click: (i) => (location.hash = `block=${i}`),
    notes: () => (current < 0 ? [] : [[String(current), places[current]]]),
  });
  const lookFor = (query) => {
    search((byId("search").value = query));
    if (byId("blocks-view").hidden) location.hash = "blocks";
    drawMap();
  };
  byId("search").oninput = (event) => lookFor(event.target.value);
  byId("legend").append(...index.domains.slice(0, 40).map((name, i) => make("button", { onclick: () => lookFor(name) }, dot(i), name)));
  const route = () => {
    const block = Number(location.hash.match(/^#block=(\d+)$/)?.[1] ?? NaN), name = location.hash.slice(1);
    const view = block < places.length ? "blocks" : byId(`${name}-view`) ? name : "manifolds";
    for (const main of document.querySelectorAll("main")) main.hidden = main.id !== `${view}-view`;
    for (const link of document.querySelectorAll("nav a")) link.classList.toggle("current", link.hash === `#${view}`);
    if (view === "blocks") {
      const first = Number(document.querySelector("main a[href^='#block=']")?.hash.slice(7) ?? 0);
      showBlock(block < places.length ? block : current < 0 ? first : current);
      drawMap();
    }
    scrollTo(0, 0);
  };
  addEventListener("hashchange", route);
  search("");
  route();
  document.body.dataset.ready = performance.now();
}
start();
