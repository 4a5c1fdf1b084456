// The gallery of new manifolds. Its settings in the address: `new` (one kind of shape) and `sheet` (the page).

import { blockLink, go, record } from "address.js";
import { index } from "data.js";
import { byId, clamp, count, fill, html, keepingFocus, menu, note, pager, percent } from "dom.js";
import { shapePlot } from "shape_plot.js";

const PER_PAGE = 12;
const found = index.shapes.filter((shape) => !shape.family);

/** Returns a sentence that explains a new shape's score. */
export function scoreOf({ score, p, documentShare }) {
  return `Score ${score.toFixed(1)}: p ${p > 1e-300 ? `= ${p.toExponential(0)}` : "< 1e-300"}, and ${percent(documentShare)} of its energy is from one document.`;
}

/** Returns links to some blocks, with commas between them. */
export const blockLinks = (blocks) => blocks.map((block, i) => [i > 0 && ", ", blockLink(block, {}, `${block}`)]);

/** Shows one page of the gallery. */
export function showGallery(view) {
  if (!found.length) return;
  const kind = found.some((shape) => shape.shape === view.new) ? view.new : null;
  const chosen = found.filter((shape) => !kind || shape.shape === kind);
  const pages = Math.ceil(chosen.length / PER_PAGE);
  const page = clamp(Math.floor(Number(view.sheet)) || 1, 1, pages);
  record({ new: kind, sheet: page > 1 ? page : null });
  const kinds = [...Map.groupBy(found, (shape) => shape.shape)].map(([name, shapes]) => [name, `${name} (${count(shapes.length)})`]);
  const controls = [
    menu("Shape", [["", `all (${count(found.length)})`], ...kinds], kind ?? "", (name) => go({ new: name, sheet: null })),
    pager(page, pages, (to) => go({ sheet: to })),
  ];
  keepingFocus(byId("gallery-controls"), () => fill(byId("gallery-controls"), controls));
  fill(byId("gallery"), chosen.slice((page - 1) * PER_PAGE, page * PER_PAGE).map(card));
}

function card(shape) {
  const title = html("h3", {}, shape.blocks.length > 1 ? "Latents " : "Block ", blockLinks(shape.blocks), `: ${shape.shape}`);
  return html("section", { class: "card" }, title, shapePlot(shape), note(scoreOf(shape)));
}
