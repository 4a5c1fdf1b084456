// Starts the page, and shows the tab that the address names.

import { NO_BLOCK, address, adjust, onChange, view } from "address.js";
import { allBlocks, index } from "data.js";
import { byId, fill } from "dom.js";
import { entry } from "entries.js";
import { showExplorer } from "explorer.js";
import { addSaving } from "figure.js";
import { showGallery } from "gallery.js";
import { MEASURES, formatted } from "selection.js";
import { shapePlot } from "shape_plot.js";

const box = byId("search");
let shownTab = null;

async function show() {
  const now = view();
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== `${now.tab}-tab`;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.dataset.tab === now.tab ? "page" : null;
  if (now.tab !== shownTab) scrollTo(0, 0);
  shownTab = now.tab;
  box.value = now.search ?? "";
  byId("tip").hidden = true;
  if (now.tab === "manifolds") showGallery(now);
  if (now.tab === "blocks") await showExplorer(now);
  document.body.dataset.ready = location.hash;
}

/** Lists a strong block from each region. Those that fire on whole words are easier to read, and are preferred. */
function showSample() {
  const wholeWords = (block) => index.tokens[block].filter((token) => /^\s\p{L}{3}/u.test(token)).length;
  const appeal = (block) => index.strengths[block] * (1 + wholeWords(block));
  const bestFirst = allBlocks.filter((block) => index.uses[block]).sort((a, b) => appeal(b) - appeal(a));
  const regions = Map.groupBy(bestFirst, (block) => index.regionOf[block]);
  fill(byId("sample"), [...regions.values()].map(([block]) => entry(block, formatted(MEASURES.use, block))));
}

// A tab keeps the view's other settings, so that each tab is as the reader left it.
for (const link of document.querySelectorAll("nav a")) {
  link.onpointerdown = link.onfocus = () => (link.href = address({ tab: link.dataset.tab }));
}

// One search is one step in the history, however many letters it has.
let isTyping = false;
box.onblur = () => (isTyping = false);
box.oninput = () => {
  const changes = { ...NO_BLOCK, tab: "blocks", search: box.value, sort: null, order: null, least: null, most: null, page: null };
  if (!isTyping) history.pushState(null, "");
  isTyping = true;
  adjust(changes);
};
box.onkeydown = (event) => {
  if (event.key !== "Enter" && event.key !== "ArrowDown") return;
  event.preventDefault();
  byId("results").firstElementChild?.focus();
};
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  box.select();
});

for (const holder of document.querySelectorAll("[data-plot]")) holder.replaceWith(shapePlot(JSON.parse(holder.dataset.plot)));
document.querySelectorAll("figure.chart").forEach(addSaving);
showSample();
onChange(show);
show();
