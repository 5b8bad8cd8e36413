// The buttons around the image, the last action, and the alerts.

import { $, counted, element, fill, write } from "../dom.js";
import { page, targets } from "../page.js";

export function drawAlerts() {
  const problem = page.failure || page.unreachable || page.state?.problem;
  $("problem").hidden = !problem;
  $("problem").firstChild.textContent = problem ?? "";
  $("dismiss").hidden = !page.failure;
  const { lost, file } = page.state ?? {};
  $("lost").hidden = !lost || page.finished;
  if (lost) $("lost").firstChild.textContent = `Another program saved ${file} without ${counted(lost, "answer")} given here.`;
}

function drawLastAction() {
  const { text, image } = page.sending ?? page.state.last;
  write("last", text);
  $("last").title = text;
  if (page.finished) return;
  fill("last-picture", image, () => (image === null ? [] : [element("img", { src: `image/${image}/large`, alt: "" })]));
}

export function drawControls() {
  const { view, state, finished } = page;
  const [item] = targets();
  const reviewing = view === "review";
  const buttons = {
    "to-label": { disabled: finished, ariaPressed: String(!reviewing && !page.asked) },
    "to-confirm": { hidden: !state.has_grids, disabled: finished, ariaPressed: String(Boolean(page.asked) && !finished) },
    "to-review": { disabled: finished, ariaPressed: String(reviewing) },
    skip: { hidden: reviewing, disabled: view === "grid" ? !page.grid?.items.length : !item },
    similar: { hidden: !state.has_grids, disabled: !item || Boolean(item.blind) },
    all: { hidden: view !== "grid", disabled: !page.grid?.items.length },
    clear: { hidden: !reviewing, disabled: !item },
    deselect: { hidden: !reviewing, disabled: !item },
    zoom: { disabled: !item, ariaPressed: String(Boolean(page.zoomed)) },
    evidence: { hidden: !(state.can_confirm || item?.guesses?.length) || (view !== "one" && !page.zoomed), disabled: finished, ariaPressed: String(page.evidence) },
    again: { hidden: !state.skipped || reviewing || finished },
    undo: { disabled: finished || !(state.can_undo || page.unsaved) },
    redo: { disabled: finished || !state.can_redo },
    edit: { disabled: finished || !state.classes.length },
    doubts: { hidden: !state.doubtful || finished },
    finish: { disabled: finished },
  };
  for (const [id, properties] of Object.entries(buttons)) Object.assign($(id), properties);
  write("again", `Offer ${state.skipped} skipped`);
  write("all-or-none", item ? "Select none" : "Select all");
  write("doubt-count", String(state.doubtful));
  document.querySelector("main").classList.toggle("tiled", view !== "one");
  document.querySelector("main").classList.toggle("finished", finished);
  drawLastAction();
}
