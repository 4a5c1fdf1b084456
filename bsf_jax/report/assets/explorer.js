// The Blocks tab: keeps the list, the map and the open block in step with the view.

import { blockSettings, record } from "address.js";
import { blockView } from "block.js";
import { blockCount, blockPage } from "data.js";
import { byId, count, fill, note } from "dom.js";
import { markInList, showList } from "list.js";
import { showMap } from "map.js";
import { blockNamed } from "search.js";
import { SELECTING, select } from "selection.js";

const shown = { list: null, selection: null, block: undefined };
let latest = null;

/** Shows a view, and builds again only the parts whose settings have changed. Returns false if a later view overtook it. */
export async function showExplorer(view) {
  latest = view;
  const listKey = (settings) => JSON.stringify(SELECTING.map((name) => settings[name] ?? null));
  const isSameList = listKey(view) === shown.list;
  const selection = isSameList ? shown.selection : await select(view);
  const block = "block" in view ? blockNamed(view.block) : (selection.blocks[0] ?? null);
  const page = block === null ? {} : await blockPage(block);
  if (view !== latest) return false;
  // The address is made to say what is shown: it loses settings that mean nothing, and names the open block.
  record({ ...selection.settings, block: block ?? view.block ?? null });

  if (!isSameList) showList(selection);
  shown.list = listKey(selection.settings);
  shown.selection = selection;
  markInList(block);
  showMap({ open: block, neighbours: page.neighbours ?? [], selection });

  const article = byId("block");
  if (article.dataset.shows === blockSettings()) return true;
  const elements = block === null ? noBlock(view) : await blockView(block, page);
  if (view !== latest) return false;
  const hadFocus = article.contains(document.activeElement);
  fill(article, elements);
  article.dataset.shows = blockSettings();
  article.scrollTop = 0;
  // On a narrow screen, the block lies below the list. It is brought into sight if the reader asked for it.
  if ("block" in view && block !== shown.block) article.scrollIntoView({ block: "start" });
  shown.block = block;
  if (hadFocus) article.focus({ preventScroll: true });
  return true;
}

function noBlock(view) {
  if ("block" in view) return note(`There is no block “${view.block}”. The blocks are numbered from 0 to ${count(blockCount - 1)}.`);
  return note("No block is open, since the list is empty.");
}
