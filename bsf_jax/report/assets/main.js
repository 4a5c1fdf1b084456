// Starts the page, and shows the tab that the address names.

import { adjust, leadTo, onChange, searching, view } from "address.js";
import { allBlocks, index } from "data.js";
import { byId, fill } from "dom.js";
import { entry } from "entries.js";
import { showExplorer } from "explorer.js";
import { showGallery } from "gallery.js";
import { addSaving } from "saving.js";
import { changeStep, restore } from "scrolling.js";
import { MEASURES, USUAL_SORT, formatted } from "selection.js";
import { shapePlot } from "shape_plot.js";

const box = byId("search");
let shownTab = null;
let showing = null; // resolves when the latest view is shown

async function show() {
  const now = view();
  const positions = changeStep();
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== `${now.tab}-tab`;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.dataset.tab === now.tab ? "page" : null;
  if (now.tab !== shownTab) scrollTo(0, 0);
  shownTab = now.tab;
  box.value = now.search ?? "";
  byId("tip").hidden = true;
  document.body.dataset.colour = now.colour === "domain" && index.domains.length ? "domain" : "region";
  if (now.tab === "manifolds") showGallery(now);
  if (now.tab === "blocks" && !(await showExplorer(now))) return;
  if (positions) await restore(positions);
  document.body.dataset.ready = location.hash;
}

/** Lists the block of each region that the list would put first. */
function showSample() {
  const { value } = MEASURES[USUAL_SORT];
  const bestFirst = allBlocks.filter((block) => index.uses[block]).sort((a, b) => value(b) - value(a));
  const regions = Map.groupBy(bestFirst, (block) => index.regionOf[block]);
  fill(byId("sample"), [...regions.values()].map(([block]) => entry(block, formatted(MEASURES.use, block))));
}

// A tab keeps the view's other settings, so that each tab is as the reader left it.
for (const link of document.querySelectorAll("nav a")) leadTo(link, () => ({ tab: link.dataset.tab }));

// One search is one step in the history, however many letters it has.
let isTyping = false;
box.onblur = () => (isTyping = false);
addEventListener("hashchange", () => (isTyping = false));
box.oninput = () => {
  if (!isTyping) history.pushState(null, "");
  isTyping = true;
  adjust(searching(box.value));
};
box.onkeydown = async (event) => {
  if (event.isComposing || (event.key !== "Enter" && event.key !== "ArrowDown")) return;
  event.preventDefault();
  if (view().tab !== "blocks") adjust({ tab: "blocks" });
  await showing; // the list may still be that of an earlier letter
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
onChange(() => (showing = show()));
showing = show();
