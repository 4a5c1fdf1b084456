// One block's page.

import { searchLink } from "address.js";
import { codePlot } from "code_plot.js";
import { wheelColour } from "colours.js";
import { blockCount, index, isImages, shapesOf, tokensNoun } from "data.js";
import { byId, chip, count, counted, fill, html, note, percent, section, shownAlone, significant, sum, swatch } from "dom.js";
import { entry } from "entries.js";
import { examples, topPatches } from "examples.js";
import { blockLinks, scoreOf, shapePlot } from "gallery.js";
import { queryFor } from "search.js";
import { ABOUT_STRENGTH, histogram } from "strength_plots.js";

const article = byId("block");
let shown = {};

/** Shows a block, or says why there is none. `asked` is what the reader asked for, if the list did not choose it. */
export async function showBlock(block, page, asked, isOvertaken) {
  if (block === null || block !== shown.block) {
    const plot = page.points && codePlot(block, page);
    const elements = block === null ? noBlock(asked) : [heading(block), await body(block, page, plot)];
    if (isOvertaken()) return;
    const hadFocus = article.contains(document.activeElement);
    fill(article, elements);
    article.scrollTop = 0;
    if (asked) article.scrollIntoView({ block: "start" }); // on a narrow screen, the block lies below the list
    if (hadFocus) article.focus({ preventScroll: true });
    shown = { block, plot };
  }
  await shown.plot?.update();
}

function noBlock(asked) {
  if (asked) return note(`There is no block “${asked}”. The blocks are numbered from 0 to ${count(blockCount - 1)}.`);
  return note("No block is open, since the list is empty.");
}

async function body(block, page, plot) {
  if (!index.sizes[block]) return note("This block is empty: it has no dimensions, and is never active.");
  if (!plot) return [note(`This block is dead: it is active on none of these ${tokensNoun}.`), neighbours(page), match(page)];
  const [strongest, ...bands] = await examples(block, page);
  const label = html("small", {}, `Main ${isImages ? "folders" : "tokens"}, with their mean strength:`);
  const strength = section("Strength", histogram(block, page.histogram), note(ABOUT_STRENGTH));
  return [
    html("p", { class: "tokens" }, label, page.mainTokens.map(mainToken)),
    isImages && page.marks.length > 0 && (await topPatches(page)),
    html("div", { class: "columns" }, section(page.centre.length > 1 ? "Inside the block" : "Its codes", plot.elements), strongest),
    html("div", { class: "flow" }, shapes(block), page.effects && effects(page), strength, match(page), neighbours(page)),
    bands,
  ];
}

function heading(block) {
  const fact = (name, value) => html("span", {}, html("b", {}, value), ` ${name}`);
  const domain = index.domains[index.domainOf[block]];
  const facts = [
    fact(`of ${tokensNoun} activate it`, percent(index.uses[block] / index.tokenCount)),
    index.uses[block] > 0 && index.sizes[block] > 1 && fact(`of ${index.sizes[block]} dimensions used`, index.dimensions[block].toFixed(1)),
    domain && html("span", {}, index.domainsAreModelLabelled ? "model-labelled domain: " : "strongest in ", html("b", {}, domain)),
  ];
  return html("header", {}, html("h2", {}, `Block ${block}`), description(block), html("p", { class: "facts" }, facts));
}

function description(block) {
  const { text, score } = index.descriptions[block] ?? {};
  const accuracy = score != null && `predicts firing with an accuracy of ${score.toFixed(2)}, where chance is 0.5`;
  if (index.areWordLists) return accuracy && note(`The mean embedding of its tokens ${accuracy}.`); // its main tokens follow
  return text && html("p", {}, text, html("small", {}, ` (model-labelled${accuracy ? `; ${accuracy}` : ""})`));
}

function shapes(block) {
  return shapesOf.get(block)?.map((shape) => {
    const others = shape.blocks.filter((other) => other !== block);
    const together = others.length > 0 && ["It makes this shape together with latents ", blockLinks(others), ". "];
    const plot = shapePlot(shape, true);
    if (!shape.family) return section(`New shape: ${shape.shape}`, plot, note(together, scoreOf(shape)));
    const about = `Their order is ${shape.order.toFixed(2)}, where an even ${shape.shape} has 1. `;
    return section(`Known manifold: ${shape.family}`, plot, note(together, about, html("a", { href: "#manifolds" }, "More")));
  });
}

function mainToken([token, uses, strength]) {
  const content = [chip(token), html("small", {}, significant(strength))];
  if (!token.trim()) return html("span", { title: counted(uses, "use") }, content);
  return searchLink(queryFor(token), { title: `${counted(uses, "use")}. Click to find its other blocks.` }, content);
}

/** Shows the tokens that the block's mean direction promotes and suppresses, and those at each end of its first axes. */
function effects(page) {
  const [mean, ...axes] = page.effects;
  const row = (heading, tokens) => [html("dt", {}, heading), html("dd", {}, tokens.map(chip))];
  const ends = axes.map(({ direction, promoted, suppressed }) => [
    row(towards(page, direction), promoted),
    row(towards(page, direction.map((value) => -value)), suppressed),
  ]);
  const more = axes.length > 0 && " The coloured rows say what is promoted more as a code moves towards that hue.";
  return section(
    "In the output",
    html("dl", { class: "effects" }, row("Promotes", mean.promoted), row("Suppresses", mean.suppressed), ends),
    note("By the logit lens: the next tokens that its mean code would favour if all later layers were skipped.", more),
  );
}

/** Names a direction by its hue, and by the three tokens whose codes lie furthest that way. */
function towards(page, direction) {
  const along = (use) => use.strength ** 2 * sum(use.offsets.map((offset, axis) => offset * direction[axis]));
  const byToken = [...Map.groupBy(page.points, (use) => shownAlone(use.token))];
  const scored = byToken.map(([token, uses]) => ({ token, score: sum(uses.map(along)) / Math.sqrt(uses.length) }));
  const furthest = scored.filter(({ score }) => score > 0).sort((a, b) => b.score - a.score);
  return [swatch(wheelColour(Math.atan2(direction[1], direction[0]))), furthest.slice(0, 3).map(({ token }) => token).join(", ")];
}

function neighbours(page) {
  const entries = page.neighbours.map((other, i) => entry(other, page.overlaps[i].toFixed(2)));
  const meaning = "The number is the overlap of the two subspaces: 1 if they are equal, and 0 at right angles.";
  return section("Neighbours", html("div", { id: "near" }, entries), note(meaning));
}

function match({ match }) {
  if (!match) return null;
  const bold = (value) => html("b", {}, value.toFixed(2));
  const byDirection = match.squaredCosines.length > 1 && ` Direction by direction, the squared cosines are ${match.squaredCosines.join(", ")}.`;
  return section(
    "In the second dictionary",
    html("p", { id: "match" }, `Block ${match.block} there overlaps it by `, bold(match.overlap), ", and the next best by ", bold(match.secondOverlap), ".", byDirection),
    note("A wide gap between the two means that both dictionaries found this block."),
  );
}
