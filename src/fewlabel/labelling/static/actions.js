// What changes the label file, or the order of the images.

import { nextAfter, openGrid, passOver } from "./grids.js";
import { page, targets, update } from "./page.js";
import { advance, putFirst } from "./queue.js";
import { ask, inTurn } from "./server.js";
import { send } from "./sync.js";

const AFRESH = { typed: "", marked: 0, warning: "", zoomed: null };
const answered = []; // the grids and selections as they were, for an undo to bring back

const fail = (error) => update({ failure: `Not saved. ${error.message}`, sending: null });
const isBlocked = () => page.failure || page.waiting || page.finished;
const ids = (items) => items.map(({ id }) => id);

// The next image is shown before the server has answered.
function decide(verb, item, body, text) {
  advance([item]);
  Object.assign(page, AFRESH, { sending: { text, image: item.id } });
  send(verb, { ids: [item.id], ...body }).catch((error) => {
    putFirst([item]);
    fail(error);
  });
  if (page.asked) openGrid({ ...page.asked });
}

// No answer is taken until the server has said which image is to be shown.
export function sendAndWait(verb, body) {
  Object.assign(page, AFRESH, { waiting: page.waiting + 1 });
  if (page.view === "review") page.selected = new Map();
  page.ticks.delete("review");
  return send(verb, body).finally(() => update({ waiting: page.waiting - 1 }));
}

// For a change after which a grid's images or their guess may no longer stand.
export const sendAndReload = (verb, body) =>
  sendAndWait(verb, body).then(() => page.view === "grid" && openGrid({ ...page.asked }));

function remember([first]) {
  const { view, asked, grid, selected, ticks } = page;
  answered.push({ id: first.id, view, asked, grid, selected, ticks: ticks.get(view) });
}

function confirm(items, label) {
  const exceptions = page.asked.kind === "unfamiliar" ? [] : page.grid.items.filter(({ id }) => !page.selected.has(id));
  const next = nextAfter(items, label, !page.state.classes.some(({ name }) => name === label));
  remember([...items, ...exceptions]);
  sendAndWait("confirm", { ids: ids(items), exceptions: ids(exceptions), label }).catch(fail);
  openGrid(next);
}

// Returns whether the answer was taken.
export function give(label, details = {}) {
  const items = targets();
  const refusesAll = page.view === "grid" && page.grid?.items.length && page.grid.label === label;
  if (page.waiting) return update({ warning: "The last change was still being saved. Answer again." });
  if (isBlocked()) return;
  if (!items.length && !refusesAll) return update({ warning: "Select some images first." });
  if (page.view === "one") decide("answer", items[0], { label }, `“${label}” for ${items[0].name}`);
  else if (page.view === "grid") confirm(items, label);
  else {
    remember(items);
    sendAndWait("change", { ids: ids(items), label, ...details }).catch(fail);
  }
  return true;
}

export function clear() {
  if (isBlocked() || page.view !== "review" || !targets().length) return;
  sendAndWait("clear", { ids: ids(targets()) }).catch(fail);
}

export function skip() {
  const [item] = targets();
  if (isBlocked()) return;
  if (page.view === "grid") passOver();
  else if (page.view === "one" && item) decide("skip", item, {}, `Skipped ${item.name}`);
}

// An undo shows what was answered, as it was just before.
function showUndone() {
  const { last, returned } = page.state;
  const view = last.is_grid ? "grid" : "review";
  const isThatOne = answered.at(-1)?.id === last.image && answered.at(-1).view === view;
  const { asked, grid, selected, ticks } = isThatOne ? answered.pop() : {};
  if (isThatOne && (last.is_grid || page.view === "review")) {
    if (ticks) page.ticks.set(view, ticks);
    update({ view, asked, grid, selected });
  } else if (page.view === "grid" && returned.length && !last.is_grid) update({ view: "one" });
  else if (page.view === "grid") openGrid({ ...page.asked });
}

const simply = (verb) => () => page.failure || page.finished || sendAndReload(verb).catch(fail);
export const undo = () => page.failure || page.finished || sendAndWait("undo").then(showUndone, fail);
export const redo = simply("redo");
export const restoreLost = simply("restore");
export const forgetLost = simply("forget");

export function offerSkipped() {
  Object.assign(page, { view: "one", asked: null });
  simply("again")();
}

export function finish() {
  inTurn(() => ask("finish", {})).then(
    (state) => update({ ...AFRESH, state, finished: true, view: "one" }),
    (error) => update({ failure: error.message }),
  );
}
