// Lets the pointer and the arrow keys work a plot of points.

import { record } from "address.js";
import { byId } from "dom.js";

const REACH = 14; // pixels from the pointer to a point that it picks
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/**
 * Hovering shows `describe(i)` for the nearest of `places()`, and a click calls `pick(i)`.
 * `favoured()` has the places, at the same indices, that win over others when they are close.
 * Dragging calls `move(right, down)` in pixels, which previews a view. An arrow key drags by `arrowStep` pixels.
 * `keys` gives other keys a function.
 */
export function interact(drawing, { places, favoured = () => [], describe, pick, move, arrowStep = 30, keys }) {
  const tip = byId("tip");
  let last = null; // where the pointer was, while its button is down
  let dragged = 0;

  function nearest(event) {
    const pointer = pointerIn(drawing, event);
    return nearestTo(pointer, favoured(), REACH / 2) ?? nearestTo(pointer, places(), REACH);
  }

  function hover(event) {
    const i = nearest(event);
    tip.hidden = i === null;
    if (i === null) return;
    tip.textContent = describe(i);
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8))}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight)}px`;
  }

  drawing.setAttribute("tabindex", 0);
  drawing.setAttribute("role", "application");
  drawing.onpointerleave = () => (tip.hidden = true);
  drawing.onlostpointercapture = () => {
    last = null;
    record();
  };
  drawing.onpointerdown = (event) => {
    drawing.setPointerCapture(event.pointerId);
    last = event;
    dragged = 0;
    tip.hidden = true;
  };
  drawing.onpointermove = (event) => {
    if (!last) return hover(event);
    const shift = [event.clientX - last.clientX, event.clientY - last.clientY];
    last = event;
    dragged += Math.hypot(...shift);
    if (dragged > 4) move(...shift);
  };
  drawing.onpointerup = (event) => {
    const i = dragged > 4 ? null : nearest(event);
    if (i !== null) pick(i);
  };
  drawing.onkeydown = (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey || !(event.key in ARROWS || event.key in keys)) return;
    event.preventDefault();
    if (event.key in keys) return keys[event.key]();
    move(...ARROWS[event.key].map((unit) => arrowStep * unit));
    record();
  };
}

/** Returns the index of the place that is nearest to a point, or null if none is within reach. */
export function nearestTo([x, y], places, reach = Infinity) {
  let best = null;
  let least = reach;
  places.forEach((place, i) => {
    const distance = place ? Math.hypot(place[0] - x, place[1] - y) : Infinity;
    if (distance >= least) return;
    best = i;
    least = distance;
  });
  return best;
}

/** Returns the pointer's place in a drawing, in pixels. */
export function pointerIn(drawing, event) {
  const box = drawing.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
}
