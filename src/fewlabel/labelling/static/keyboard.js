// The keys. No letter is a command: letters go to the box, so stray typing changes no label.

import { clear, redo, skip, undo } from "./actions.js";
import { choose, giveMarked, giveTyped, moveMark } from "./choices.js";
import { $ } from "./dom.js";
import { back, toggleSimilar, toggleZoom } from "./navigation.js";
import { page, update } from "./page.js";
import { areTouched, saveNone } from "./ticks.js";

const TIME_TO_LOOK_MS = 200; // an Enter that follows an answer sooner was not meant for the new image
let answeredAt = -Infinity;

function answering(event, action) {
  return () => {
    answeredAt = event.timeStamp;
    action();
    if (!page.typed) $("typed").blur();
  };
}

function onEnter(event) {
  if (event.target.matches("button, summary")) return null; // reached with Tab
  if (!page.typed && !areTouched() && event.timeStamp - answeredAt < TIME_TO_LOOK_MS) {
    return () => update({ warning: "That Enter came too soon after the last answer, and was ignored." });
  }
  return answering(event, event.shiftKey ? giveTyped : giveMarked);
}

function withControl(event) {
  const key = event.key.toLowerCase();
  if (key === "z" && page.typed) return back;
  if (key === "z") return event.shiftKey ? redo : undo;
  return key === "y" ? redo : null;
}

function actionFor(event) {
  const { key, target } = event;
  if ((event.ctrlKey || event.metaKey) && !event.altKey) return withControl(event);
  if (key === "Enter") return onEnter(event);
  if (key === "Escape") return () => (back(), $("typed").blur());
  if (key === "ArrowDown" || key === "ArrowUp") return () => moveMark(key === "ArrowDown" ? 1 : -1);
  if (target === $("typed") || page.typed || event.altKey) return null;
  if (key === " " && target.matches("button, summary")) return null;
  const keyed = page.state.classes.find((each) => each.key === key);
  if (keyed) return answering(event, () => choose(keyed.name));
  if (key === "-" && page.state.toggles) return answering(event, saveNone);
  return { ArrowRight: skip, Delete: clear, " ": toggleZoom, "+": toggleSimilar, "/": () => $("typed").focus() }[key];
}

export function onKey(event) {
  if (!page.state || page.finished || !event.key || event.isComposing || $("editor").open) return;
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
