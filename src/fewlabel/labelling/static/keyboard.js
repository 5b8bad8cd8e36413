// The keys. No letter is a command: letters go to the box, so stray typing changes no label.

import { clear, redo, skip, undo } from "./actions.js";
import { choose, giveMarked, giveTyped, moveMark } from "./choices.js";
import { $ } from "./dom.js";
import { findSimilar } from "./grids.js";
import { back, selectAllOrNone, toggleEvidence, toggleZoom } from "./navigation.js";
import { page, update } from "./page.js";
import { areTouched, saveNone } from "./ticks.js";

const TIME_TO_LOOK_MS = 200; // an Enter that follows an answer sooner was not meant for the new image
const TIME_TO_LOOK_AT_GRID_MS = 400;
// A letter that follows a digit this soon goes on with a name. A name that exists may take longer.
const TYPING_MS = 500;
const SLOW_TYPING_MS = 1500;
const QUICK_TYPING_MS = 200; // with --multi-label, where the next class needs no look at a new image
let answeredAt = -Infinity;
let digits = null; // the latest run of them: its text, its time, and how to take it back

function answering(event, action) {
  return () => {
    answeredAt = event.timeStamp;
    action();
    if (!page.typed) $("typed").blur();
    update({});
  };
}

function onDigit(event, name, earlier) {
  const isRun = earlier && event.timeStamp - earlier.at < TYPING_MS;
  const { text, answers, ticks } = isRun ? earlier : { text: "", answers: 0, ticks: new Map(page.ticks) };
  digits = { text: text + event.key, at: event.timeStamp, answers: answers + (choose(name) ? 1 : 0), ticks };
}

function goesOn({ key, timeStamp, ctrlKey, metaKey }, earlier) {
  if (!earlier || ctrlKey || metaKey || key.length > 1 || key === "+" || key === "/") return false;
  const text = (earlier.text + key).toLowerCase();
  const isKnown = page.state.classes.some(({ name }) => name.toLowerCase().startsWith(text));
  if (page.state.classes.some((each) => each.key === key)) return isKnown && timeStamp - earlier.at < TYPING_MS;
  return timeStamp - earlier.at < (isKnown ? SLOW_TYPING_MS : page.state.toggles ? QUICK_TYPING_MS : TYPING_MS);
}

// The digits began a name, such as 3rd growth. What they did is taken back, and they go to the box.
function retype({ text, answers, ticks }, key) {
  page.ticks = ticks;
  for (let count = 0; count < answers; count++) undo();
  update({ typed: text + key, warning: "" });
  $("typed").focus();
}

function onEnter(event) {
  if (event.target.matches("button, summary") && !event.target.matches("#grid .tile")) return null; // reached with Tab
  const isGridNew = page.view === "grid" && event.timeStamp - page.grid?.shownAt < TIME_TO_LOOK_AT_GRID_MS;
  if (!page.typed && !areTouched() && (isGridNew || event.timeStamp - answeredAt < TIME_TO_LOOK_MS)) {
    return () => update({ warning: "That Enter came too soon after the last answer, and was ignored." });
  }
  return answering(event, event.shiftKey ? giveTyped : giveMarked);
}

function withControl(event) {
  const key = event.key.toLowerCase();
  if (key === "z" && page.typed) return back;
  if (key === "z") return event.shiftKey ? redo : undo;
  if (key === "a" && page.view === "grid" && !page.typed) return selectAllOrNone;
  return key === "y" ? redo : null;
}

function actionFor(event) {
  const { key, target } = event;
  const earlier = digits;
  if (key !== "Shift" && !event.repeat) digits = null;
  if (goesOn(event, earlier)) return () => retype(earlier, key);
  if ((event.ctrlKey || event.metaKey) && !event.altKey) return withControl(event);
  if (key === "Enter") return onEnter(event);
  if (key === "Escape") return () => (back(), $("typed").blur());
  if (key === "ArrowDown" || key === "ArrowUp") return () => moveMark(key === "ArrowDown" ? 1 : -1);
  if (target === $("typed") || page.typed || event.altKey) return null;
  if (key === " " && target.matches("button, summary")) return null;
  const keyed = page.state.classes.find((each) => each.key === key);
  if (keyed) return answering(event, () => onDigit(event, keyed.name, earlier));
  if (key === "-" && page.state.toggles) return answering(event, saveNone);
  return { ArrowRight: skip, Delete: clear, " ": toggleZoom, "?": toggleEvidence, "+": findSimilar, "/": () => $("typed").focus() }[key];
}

document.addEventListener("pointerdown", () => (digits = null));

export function onKey(event) {
  if (!page.state || page.finished || !event.key || event.isComposing) return;
  if (document.querySelector("dialog[open]") || event.target.matches("select")) return;
  const action = actionFor(event);
  if (action) {
    event.preventDefault();
    if (!event.repeat || event.key === "ArrowDown" || event.key === "ArrowUp") action();
    return;
  }
  const isShortcut = (event.ctrlKey || event.metaKey) && !event.altKey;
  const isText = (/^\S$/u.test(event.key) && !isShortcut) || event.key === "Dead";
  if (isText || (page.typed && event.key === "Backspace")) $("typed").focus(); // which then gets the key
}
