// Draws a manifold: a named point for each word.

import { ACCENT, orderColour } from "colours.js";
import { shownAlone } from "dom.js";
import { figure, rule } from "figure.js";
import { AROUND, dot, fit, labels } from "marks.js";
import { smallText, wrapped } from "text.js";

/**
 * Returns the figure of one of the plots that gallery.py makes. A known family is joined and coloured in its order.
 * On a block's page, colour already means direction, so `isPlain` leaves it out.
 */
export function shapePlot({ title, caption, shape, labels: words, points, placesInFamily }, isPlain = false) {
  const isColoured = placesInFamily && !isPlain;
  const order = `The line${isColoured ? " and the colours follow" : " follows"} the family's own order.`;

  function draw(width) {
    const height = Math.min(0.9 * width, 340);
    const places = points.map(fit(points, width, height, 36));
    const path = shape === "ring" ? [...places, places[0]] : places;
    const wanted = words.map((word, i) => ({ text: shownAlone(word), place: places[i], size: 11 }));
    const colourOf = (i) => (isColoured ? orderColour(placesInFamily[i], shape) : ACCENT);
    const lines = wrapped(caption, width, 11).map((line, i) => smallText(width / 2, height + 12 + 14 * i, line, "middle"));
    const children = [
      placesInFamily && rule(path),
      labels(wanted, width, height, AROUND, places),
      places.map((place, i) => (isPlain ? plainDot(place) : dot(place, 4.5, colourOf(i)))),
      lines,
    ];
    const key = `The points are drawn on the plane in which they spread most. ${placesInFamily ? order : ""}`;
    return { height: height + 4 + 14 * lines.length, children, key };
  }
  return figure(title, draw).element;
}

function plainDot(place) {
  const element = dot(place, 3.5, "#1d2433");
  element.classList.add("ink");
  return element;
}
