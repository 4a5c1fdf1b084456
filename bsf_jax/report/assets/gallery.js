// The gallery of new manifolds. Its settings in the address: `new` (one kind of shape) and `sheet` (the page).

import { go } from "address.js";
import { index } from "data.js";
import { byId, clamp, count, fill, html, keepingFocus, menu, note, pager, percent } from "dom.js";
import { blockLink } from "entries.js";
import { shapePlot } from "shape_plot.js";

const PER_PAGE = 12;
const found = index.shapes.filter((shape) => !shape.family);

/** Returns a sentence that explains a new shape's score. */
export function scoreOf({ score, p, documentShare }) {
  return `Score ${score.toFixed(1)}: p = ${p.toExponential(0)}, and ${percent(documentShare)} of its energy is from one document.`;
}

/** Shows one page of the gallery. */
export function showGallery(view) {
  if (!found.length) return;
  const chosen = found.filter((shape) => !view.new || shape.shape === view.new);
  const pages = Math.ceil(chosen.length / PER_PAGE);
  const page = clamp(Math.floor(Number(view.sheet)) || 1, 1, pages);
  const kinds = [...Map.groupBy(found, (shape) => shape.shape)].map(([kind, shapes]) => [kind, `${kind} (${count(shapes.length)})`]);
  const controls = [
    menu("Shape", [["", `all (${count(found.length)})`], ...kinds], view.new ?? "", (kind) => go({ new: kind, sheet: null })),
    pager(page, pages, (to) => go({ sheet: to })),
  ];
  keepingFocus(byId("gallery-controls"), () => fill(byId("gallery-controls"), controls));
  fill(byId("gallery"), chosen.slice((page - 1) * PER_PAGE, page * PER_PAGE).map(card));
}

function card(shape) {
  const title = html("h3", {}, blockLink(shape.block, {}, `Block ${shape.block}`), ` ${shape.shape}`);
  return html("section", { class: "card" }, title, shapePlot(shape), note(scoreOf(shape)));
}
