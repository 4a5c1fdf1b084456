// Draws a manifold: a named point for each word, coloured by its order.

import { orderColour } from "colours.js";
import { shownAlone } from "dom.js";
import { figure, rule, smallText } from "figure.js";
import { AROUND, dot, fit, labels } from "marks.js";

/** Returns the figure of one of the plots that gallery.py makes. */
export function shapePlot({ title, shape, labels: words, points, isJoined }) {
  function draw(width) {
    const height = Math.min(0.9 * width, 340);
    const places = points.map(fit(points, width, height, 36));
    const path = shape === "ring" ? [...places, places[0]] : places;
    const wanted = words.map((word, i) => ({ text: shownAlone(word), place: places[i], size: 11 }));
    const children = [
      isJoined && rule(path),
      labels(wanted, width, height, AROUND, places),
      places.map((place, i) => dot(place, 4.5, orderColour(i, places.length, shape))),
      smallText(width / 2, height + 12, title, "middle"),
    ];
    return { height: height + 18, children };
  }
  return figure(title, draw).element;
}
