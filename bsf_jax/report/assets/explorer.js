// The Blocks tab: keeps the list, the map and the open block in step with the view.

import { blockSettings, record } from "address.js";
import { blockView } from "block.js";
import { blockPage } from "data.js";
import { byId, fill, note } from "dom.js";
import { markInList, showList } from "list.js";
import { showMap } from "map.js";
import { blockNamed } from "search.js";
import { SELECTING, select } from "selection.js";

const shown = { list: null, selection: null };
let latest = null;

/** Shows a view. Only the parts whose settings have changed are built again. */
export async function showExplorer(view) {
  latest = view;
  const listKey = JSON.stringify([...SELECTING, "page"].map((name) => view[name]));
  const selection = listKey === shown.list ? shown.selection : await select(view);
  const block = blockNamed(view.block ?? "") ?? selection.blocks[0] ?? null;
  const page = block === null ? {} : await blockPage(block);
  if (view !== latest) return; // the reader has moved on
  record({ block }); // so that Back, or a copy of the address, leads to this block

  const isSameList = listKey === shown.list;
  if (!isSameList) showList(view, selection);
  shown.list = listKey;
  shown.selection = selection;
  markInList(block);
  showMap({ open: block, neighbours: page.neighbours ?? [], hits: selection.isNarrowed ? selection.blocks : null });

  const article = byId("block");
  if (article.dataset.shows === blockSettings()) return;
  const elements = block === null ? note("No block is open. Try another word, or fewer filters.") : await blockView(block, page);
  if (view !== latest) return;
  const hadFocus = article.contains(document.activeElement);
  fill(article, elements);
  article.dataset.shows = blockSettings();
  article.scrollTop = 0;
  if (isSameList) article.scrollIntoView({ block: "start" }); // on a narrow screen, it lies below the list
  if (hadFocus) article.focus({ preventScroll: true });
}
