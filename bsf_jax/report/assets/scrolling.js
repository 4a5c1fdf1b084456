// Remembers how far the page and its panes were scrolled at each step of the history, for Back and Forward.

import { byId } from "dom.js";

const panes = [document.scrollingElement, byId("side"), byId("listed"), byId("block")];
const positions = new Map();
let step = null;

history.scrollRestoration = "manual";

/** Call it when the address changes, before the page does. Returns the positions to restore, if this step has been shown. */
export function changeStep() {
  if (!history.state) history.replaceState({ step: Math.random() }, "");
  if (history.state.step === step) return null;
  positions.set(step, panes.map((pane) => pane.scrollTop));
  step = history.state.step;
  return positions.get(step) ?? null;
}

/** Scrolls each pane to its position. */
export async function restore(tops) {
  await figuresAreDrawn();
  panes.forEach((pane, i) => (pane.scrollTop = tops[i]));
}

/** Resolves once new figures have their height. A figure is drawn in the frame after it is added. */
export const figuresAreDrawn = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
