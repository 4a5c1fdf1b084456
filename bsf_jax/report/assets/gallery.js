// Draws manifolds, and shows the gallery of new ones. Its settings: `new` (one kind of shape) and `sheet` (the page).

import { blockLink } from "address.js";
import { ACCENT, wheelColour } from "colours.js";
import { labelled, menu, pager, setter, showSettings } from "controls.js";
import { index } from "data.js";
import { byId, count, fill, html, note, percent, shownAlone } from "dom.js";
import { figure } from "figure.js";
import { AROUND, INK, dot, fit, labels, rule } from "marks.js";

const found = index.shapes.filter((shape) => !shape.family);
const kinds = [...Map.groupBy(found, (each) => each.shape)].map(([kind, shapes]) => [kind, `${kind} (${count(shapes.length)})`]);
const kindMenu = menu("new", "Shape", [["", `all (${count(found.length)})`], ...kinds], setter(["sheet"]));
const sheets = pager("sheet", 12);
if (found.length) fill(byId("gallery-controls"), labelled(kindMenu), sheets.element);

/** Shows one page of the gallery. */
export function showGallery() {
  showSettings(kindMenu);
  const chosen = found.filter((each) => !kindMenu.value || each.shape === kindMenu.value);
  fill(byId("gallery"), sheets.pageOf(chosen).map(card));
}

function card(shape) {
  const title = html("h3", {}, shape.blocks.length > 1 ? "Latents " : "Block ", blockLinks(shape.blocks), `: ${shape.shape}`);
  return html("section", { class: "card" }, title, shapePlot(shape), note(scoreOf(shape)));
}

/** Returns a sentence that explains a new shape's score. */
export function scoreOf({ score, p, documentShare }) {
  const evidence = p > 1e-300 ? `p = ${p.toExponential(0)}` : "p < 1e-300";
  return `Score ${score.toFixed(1)}: ${evidence}, and ${percent(documentShare)} of its energy is from one document.`;
}

/** Returns links to some blocks, with commas between them. */
export const blockLinks = (blocks) => blocks.map((block, i) => [i > 0 && ", ", blockLink(block, {}, `${block}`)]);

/**
 * Returns the figure of one of the plots that gallery.py makes. A known family is joined and coloured in its order.
 * On a block's page, colour already means direction, so `isPlain` leaves it out.
 */
export function shapePlot({ title, caption, shape, labels: words, points, placesInFamily }, isPlain = false) {
  const order = placesInFamily ? ` The line${isPlain ? " follows" : " and the colours follow"} the family's own order.` : "";
  const turn = 2 * Math.PI * (shape === "ring" ? 1 : 0.7); // a ring's two ends meet, and a line's differ
  const colourOf = (i) => (placesInFamily ? wheelColour(turn * placesInFamily[i]) : ACCENT);

  function draw(width) {
    const height = Math.min(0.9 * width, 340);
    const places = points.map(fit(points, width, height, 36));
    const children = [
      placesInFamily && rule(shape === "ring" ? [...places, places[0]] : places),
      labels(words.map((word, i) => ({ text: shownAlone(word), place: places[i], size: 11 })), width, height, AROUND, places),
      places.map((place, i) => dot(place, 4, isPlain ? INK : colourOf(i))),
    ];
    return { height, children, caption, key: `The points are drawn on the plane in which they spread most.${order}` };
  }
  return figure(title, draw).element;
}
