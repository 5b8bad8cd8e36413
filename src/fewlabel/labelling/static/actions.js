// What changes the label file, or the order of the images.

import { counted } from "./dom.js";
import { page, targets, update } from "./page.js";
import { advance, putFirst } from "./queue.js";
import { ask, inTurn } from "./server.js";
import { send } from "./sync.js";

const AFRESH = { typed: "", marked: 0, warning: "", zoomed: false, ticks: null };

const fail = (error) => update({ failure: `Not saved. ${error.message}`, sending: null });
const isBlocked = () => page.failure || page.waiting || page.finished;
const ids = (items) => items.map(({ id }) => id);

// The next image is shown before the server has answered.
function decide(verb, items, body, text) {
  advance(items);
  Object.assign(page, AFRESH, { view: "one", selected: new Map(), sending: { text, image: items[0].id } });
  send(verb, { ids: ids(items), ...body }).catch((error) => {
    putFirst(items.slice(0, 1));
    fail(error);
  });
}

// No answer is taken until the server has said which image is to be shown.
export function sendAndWait(verb, body) {
  Object.assign(page, AFRESH, { waiting: page.waiting + 1, selected: new Map() });
  if (page.view === "similar") page.view = "one";
  return send(verb, body).finally(() => update({ waiting: page.waiting - 1 }));
}

export function give(label, details = {}) {
  const items = targets();
  if (page.waiting) return update({ warning: "The last change was still being saved. Answer again." });
  if (isBlocked()) return;
  if (!items.length) return update({ warning: "Select the images to change first." });
  if (page.view === "review") return sendAndWait("change", { ids: ids(items), label, ...details }).catch(fail);
  const what = items.length > 1 ? counted(items.length, "image") : items[0].name;
  decide("answer", items, { label }, `“${label}” for ${what}`);
}

export function clear() {
  if (isBlocked() || page.view !== "review" || !targets().length) return;
  sendAndWait("clear", { ids: ids(targets()) }).catch(fail);
}

export function skip() {
  const [item] = targets();
  if (!isBlocked() && page.view === "one" && item) decide("skip", [item], {}, `Skipped ${item.name}`);
}

const simply = (verb) => () => page.failure || page.finished || sendAndWait(verb).catch(fail);
export const undo = simply("undo");
export const redo = simply("redo");
export const restoreLost = simply("restore");
export const forgetLost = simply("forget");

export function offerSkipped() {
  page.view = "one";
  simply("again")();
}

export function finish() {
  inTurn(() => ask("finish", {})).then(
    (state) => update({ ...AFRESH, state, finished: true, view: "one" }),
    (error) => update({ failure: error.message }),
  );
}
