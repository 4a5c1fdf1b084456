// Starts the page, and shows the view that the address names.

import { record, searching, view } from "address.js";
import { showBlock } from "block.js";
import { allBlocks, blockNamed, blockPage, index } from "data.js";
import { byId, fill } from "dom.js";
import { entry } from "entries.js";
import { figuresAreDrawn } from "figure.js";
import { shapePlot, showGallery } from "gallery.js";
import { markInList, showList } from "list.js";
import { showMap } from "map.js";
import { addSaving } from "saving.js";
import { MEASURES, formatted } from "selection.js";

const box = byId("search");
const panes = [document.scrollingElement, byId("side"), byId("listed"), byId("block")];
const scrolled = new Map(); // how far the panes were scrolled at each step of the history, for Back and Forward
let shown = {};
let listing = null; // resolves when the latest list is shown, which is before the map and the block are drawn

async function show() {
  const { tab, search = "" } = view();
  if (!history.state) history.replaceState({ step: Math.random() }, "");
  const now = { tab, step: history.state.step };
  scrolled.set(shown.step, panes.map((pane) => pane.scrollTop));
  const tops = now.step !== shown.step && scrolled.get(now.step);
  if (tab !== shown.tab) scrollTo(0, 0);
  shown = now;

  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== `${tab}-tab`;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${tab}` ? "page" : null;
  box.value = search;
  byId("tip").hidden = true;
  if (tab === "manifolds") showGallery();
  if (tab === "blocks") await showBlocksTab(() => shown !== now);
  await figuresAreDrawn();
  if (shown !== now) return;
  if (tops) panes.forEach((pane, i) => (pane.scrollTop = tops[i]));
  document.body.dataset.ready = location.hash;
}

/** Shows the list, the map and the open block. While their parts are unpacked, a later view may overtake this one. */
async function showBlocksTab(isOvertaken) {
  listing = showList(isOvertaken);
  const selection = await listing;
  if (isOvertaken()) return;
  const asked = view().block;
  const block = asked ? blockNamed(asked) : (selection.blocks[0] ?? null);
  record({ block: block ?? asked ?? null });
  markInList(block);
  const page = block === null ? {} : await blockPage(block);
  if (isOvertaken()) return;
  showMap(block, page.neighbours ?? [], selection);
  await showBlock(block, page, asked, isOvertaken);
}

/** Lists the block of each region that the list would put first. */
function showSample() {
  const [{ value }] = Object.values(MEASURES);
  const bestFirst = allBlocks.filter((block) => index.uses[block]).sort((a, b) => value(b) - value(a));
  const regions = Map.groupBy(bestFirst, (block) => index.regionOf[block]);
  fill(byId("sample"), [...regions.values()].map(([block]) => entry(block, formatted(MEASURES.use, block))));
}

function adjust(changes) {
  record(changes);
  show();
}

// One search is one step in the history, however many letters it has.
let isTyping = false;
box.onblur = () => (isTyping = false);
box.oninput = () => {
  if (!isTyping) history.pushState(null, "");
  isTyping = true;
  adjust(searching(box.value));
};
box.onkeydown = async (event) => {
  if (event.isComposing || (event.key !== "Enter" && event.key !== "ArrowDown")) return;
  event.preventDefault();
  if (view().tab !== "blocks") adjust({ tab: "blocks" });
  await listing; // the list may still be that of an earlier letter
  byId("results").firstElementChild?.focus();
};
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  box.select();
});
addEventListener("hashchange", () => {
  isTyping = false;
  show();
});

history.scrollRestoration = "manual";
for (const holder of document.querySelectorAll("[data-plot]")) holder.replaceWith(shapePlot(JSON.parse(holder.dataset.plot)));
document.querySelectorAll("figure.chart").forEach(addSaving);
showSample();
show();
