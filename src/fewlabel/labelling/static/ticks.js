// With --multi-label, classes are ticked on and off, and saved together.

import { give } from "./actions.js";
import { isSameClass } from "./matching.js";
import { page, targets, update } from "./page.js";

export const NO_CLASS = "none";

export const classesIn = (label) => (!label || label === NO_CLASS ? [] : label.split(";"));

export const spelt = (label) => (label === NO_CLASS ? "None of the classes" : classesIn(label).join(", "));

// What the ticks start from: each image's own label in the gallery, and otherwise the guess.
function startingLabels() {
  const items = targets();
  return page.view === "review" ? items.map(({ label }) => label) : [items[0]?.guesses[0]?.label];
}

const subject = () => (page.view === "review" ? targets() : page.queue.slice(0, 1)).map(({ id }) => id).join();

export const areTouched = () => page.ticks?.subject === subject();

export const canSave = () => targets().length > 0 && (areTouched() || startingLabels().every(Boolean));

// By class, "true" or, if only some of the selected images have it, "mixed".
export function ticks() {
  if (areTouched()) return page.ticks.states;
  const labels = startingLabels().map(classesIn);
  return new Map(labels.flat().map((name) => [name, labels.every((own) => own.includes(name)) ? "true" : "mixed"]));
}

export const ticked = (state = "true") => [...ticks()].filter(([, own]) => own === state).map(([name]) => name);

export function toggle(typed) {
  if (!targets().length) return update({ warning: "Select the images to change first." });
  if (/[;|]/.test(typed) || isSameClass(typed, NO_CLASS)) {
    return update({ warning: "A class cannot be called none, or hold a ; or a |. Tick one class at a time." });
  }
  const states = new Map(ticks());
  const known = [...page.state.classes.map(({ name }) => name), ...states.keys()];
  const name = known.find((each) => isSameClass(each, typed)) ?? typed;
  if (states.get(name) === "true") states.delete(name);
  else states.set(name, "true");
  update({ ticks: { subject: subject(), states }, typed: "", marked: 0, warning: "" });
}

export function save() {
  if (targets().length && !canSave()) return update({ warning: "Tick its classes first, or press − if it has none." });
  give(ticked().join(";") || NO_CLASS, { keep: ticked("mixed") });
}

export const saveNone = () => give(NO_CLASS);
