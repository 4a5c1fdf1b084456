// The colours of codes, regions and domains. All of them read on a light page and on a dark one.

import { index } from "data.js";

export const GREY = "#98a0ae";
export const ACCENT = index.palette[0];

/** The commonest domains have a colour each, and the rest share the last. */
export const COLOURED_DOMAINS = index.domains.length > index.palette.length ? index.palette.length - 1 : index.domains.length;
export const domainColour = (domain) => (domain < 0 ? GREY : index.palette[Math.min(domain, COLOURED_DOMAINS)]);
export const regionColour = (region) => index.palette[region];

/** Returns the colour at an angle, from grey at a radius of 0 to full colour at 1. */
export function wheelColour(angle, radius = 1) {
  const hues = index.wheel[Math.round(Math.min(radius, 1) * (index.wheel.length - 1))];
  const [red, green, blue] = hues.at(Math.round((hues.length * angle) / (2 * Math.PI)) % hues.length);
  return `rgb(${red},${green},${blue})`;
}

/** Returns the colour of a use of a block: where its direction lies on the block's first two axes. */
export function useColour(page, { offsets }) {
  if (offsets.length < 2) return index.palette[1];
  const [x, y] = offsets;
  return wheelColour(Math.atan2(y, x), Math.hypot(x, y) / Math.max(page.spread, 1e-6));
}
