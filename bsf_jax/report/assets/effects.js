// Shows the tokens that a block promotes and suppresses in the model's output.

import { wheelColour } from "colours.js";
import { chip, html, note, shownAlone, sum, swatch } from "dom.js";

const EXAMPLES = 3;

/** Returns a row for each end of the block's mean direction, and for each end of its first axes. */
export function effects(page) {
  const [mean, ...axes] = page.effects;
  const row = (heading, tokens) => [html("dt", {}, heading), html("dd", {}, tokens.map(chip))];
  const ends = axes.flatMap(({ direction, promoted, suppressed }) => [
    row(towards(page, direction), promoted),
    row(towards(page, direction.map((value) => -value)), suppressed),
  ]);
  const more = axes.length ? " The coloured rows say what is promoted more as a code moves towards that hue." : "";
  return [
    html("dl", { class: "effects" }, row("Promotes", mean.promoted), row("Suppresses", mean.suppressed), ends),
    note("By the logit lens: the next tokens that its mean code would favour if all later layers were skipped.", more),
  ];
}

/** Names a direction by its hue, and by the tokens whose codes lie furthest that way. */
function towards(page, direction) {
  const along = (use) => use.strength ** 2 * sum(use.offsets.map((offset, axis) => offset * direction[axis]));
  const byToken = [...Map.groupBy(page.points, (use) => shownAlone(use.token))];
  const scored = byToken.map(([token, uses]) => ({ token, score: sum(uses.map(along)) / Math.sqrt(uses.length) }));
  const furthest = scored.filter(({ score }) => score > 0).sort((a, b) => b.score - a.score);
  const colour = wheelColour(Math.atan2(direction[1], direction[0]));
  return [swatch(colour), furthest.slice(0, EXAMPLES).map(({ token }) => token).join(", ")];
}
