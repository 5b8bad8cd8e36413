// What changes only the view: none of this is saved.

import { page, targets, update } from "./page.js";
import { isDecided } from "./queue.js";
import { ask, inTurn } from "./server.js";
import { refresh } from "./sync.js";
import { areTouched } from "./ticks.js";

function show(view, selected = []) {
  update({ view, selected: new Map(selected.map((item) => [item.id, item])), zoomed: false, warning: "", marked: 0 });
}

export const showOne = () => show("one");

export function showGallery() {
  show("review");
  refresh();
}

export async function toggleSimilar() {
  if (page.view === "similar") return showOne();
  const [item] = targets();
  if (page.view !== "one" || !item || item.blind) return;
  try {
    const found = await inTurn(() => ask(`similar/${item.id}`));
    if (page.view !== "one" || page.queue[0]?.id !== item.id) return;
    page.similar = found.filter((each) => !isDecided(each));
    if (page.similar.length > 1) show("similar", page.similar);
    else update({ warning: "The model has found no similar images yet." });
  } catch (error) {
    update({ failure: error.message });
  }
}

export function select(items, selected) {
  items.forEach((item) => (selected ? page.selected.set(item.id, item) : page.selected.delete(item.id)));
  update({ warning: "", marked: 0 });
}

export const deselect = () => show(page.view);

export const toggleZoom = () => update({ zoomed: !page.zoomed && targets().length > 0 });

export const dismiss = () => update({ failure: "" });

// One step back from wherever the user is.
export function back() {
  if (page.failure) dismiss();
  else if (page.typed) update({ typed: "", marked: 0, warning: "" });
  else if (page.zoomed) toggleZoom();
  else if (areTouched()) update({ ticks: null });
  else if (page.view === "review" && page.selected.size) deselect();
  else showOne();
}
