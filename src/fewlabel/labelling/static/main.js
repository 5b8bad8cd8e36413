// The labelling page: joins the controls to the actions, and the state to the views.

import * as actions from "./actions.js";
import { $ } from "./dom.js";
import { findSimilar, showGuesses } from "./grids.js";
import { onKey } from "./keyboard.js";
import * as navigation from "./navigation.js";
import { page, update } from "./page.js";
import { onClick } from "./pointer.js";
import { poll } from "./sync.js";
import { drawClasses } from "./views/classes.js";
import { drawAlerts, drawControls } from "./views/controls.js";
import { openEditor } from "./views/editor.js";
import { drawEnding, openEnding } from "./views/ending.js";
import { drawGallery } from "./views/gallery.js";
import { drawGrid } from "./views/grid.js";
import { drawStage } from "./views/stage.js";
import { drawStanding } from "./views/standing.js";
import { drawSelection, keepFocus } from "./views/tiles.js";

// The grid fits the room that the others leave.
const VIEWS = [drawStage, drawClasses, drawControls, drawStanding, drawGallery, drawGrid, drawSelection, keepFocus, drawEnding];
const BUTTONS = {
  "to-label": navigation.showOne,
  "to-confirm": showGuesses,
  "to-review": navigation.showGallery,
  similar: findSimilar,
  all: navigation.selectAllOrNone,
  zoom: navigation.toggleZoom,
  evidence: navigation.toggleEvidence,
  deselect: navigation.deselect,
  dismiss: navigation.dismiss,
  skip: actions.skip,
  again: actions.offerSkipped,
  clear: actions.clear,
  undo: actions.undo,
  redo: actions.redo,
  restore: actions.restoreLost,
  forget: actions.forgetLost,
  finish: openEnding,
  edit: openEditor,
};

for (const [id, action] of Object.entries(BUTTONS)) $(id).onclick = () => action();
$("typed").oninput = () => update({ typed: $("typed").value, marked: 0, warning: "" });
document.addEventListener("keydown", onKey);
document.addEventListener("click", onClick, { capture: true });
document.addEventListener("redraw", () => {
  drawAlerts();
  if (page.state) VIEWS.forEach((draw) => draw());
});
window.onresize = () => update({});
window.onbeforeunload = (event) => void (page.unsaved && event.preventDefault());
poll();
