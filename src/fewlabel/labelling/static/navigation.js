// What changes only the view: none of this is saved.

import { page, pointed, selection, targets, update } from "./page.js";
import { refresh } from "./sync.js";
import { areTouched, forgetTicks } from "./ticks.js";

function show(view) {
  page.ticks.delete("review");
  update({ view, asked: null, selected: new Map(), zoomed: null, warning: "", marked: 0 });
}

export const showOne = () => show("one");

export function showGallery() {
  show("review");
  refresh();
}

export function select(items, selected) {
  items.forEach((item) => (selected ? page.selected.set(item.id, item) : page.selected.delete(item.id)));
  if (!page.selected.size) page.ticks.delete("review");
  update({ warning: "", marked: 0 });
}

export function selectAllOrNone() {
  if (page.view === "grid") update({ selected: selection(page.selected.size ? [] : (page.grid?.items ?? [])) });
}

export const deselect = () => show("review");

export function toggleZoom() {
  const item = (page.view !== "one" && pointed()) || targets().at(-1);
  update({ zoomed: page.zoomed ? null : item });
}

export const toggleEvidence = () => update({ evidence: !page.evidence });

export const dismiss = () => update({ failure: "" });

// One step back from wherever the user is.
export function back() {
  if (page.failure) dismiss();
  else if (page.typed) update({ typed: "", marked: 0, warning: "" });
  else if (page.zoomed) toggleZoom();
  else if (areTouched()) forgetTicks();
  else if (page.view === "review" && page.selected.size) deselect();
  else showOne();
}
