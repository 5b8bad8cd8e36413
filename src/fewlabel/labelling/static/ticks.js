// With --multi-label, classes are ticked on and off, and saved together.

import { give } from "./actions.js";
import { classesIn, isSameClass, NO_CLASS } from "./matching.js";
import { page, targets, update } from "./page.js";

export const spelt = (label) => (label === NO_CLASS ? "None of the classes" : classesIn(label).join(", "));

// What the ticks start from: each image's own label in the gallery, and otherwise the guess.
function startingLabels() {
  if (page.view === "review") return targets().map(({ label }) => label);
  return [page.view === "grid" ? page.grid?.label : page.queue[0]?.guesses[0]?.label];
}

// An image's ticks outlast its answer, so an undo finds them again.
const subject = () => (page.view === "one" ? page.queue[0]?.id : page.view);

export const areTouched = () => page.ticks.has(subject());

export function forgetTicks() {
  page.ticks.delete(subject());
  update({});
}

export const canSave = () => targets().length > 0 && (areTouched() || startingLabels().every(Boolean));

// By class, "true" or, if only some of the selected images have it, "mixed".
// In the gallery only the user's changes are stored, since more images may yet be selected.
export function ticks() {
  const labels = areTouched() && page.view !== "review" ? [] : startingLabels().map(classesIn);
  const own = labels.flat().map((name) => [name, labels.every((each) => each.includes(name)) ? "true" : "mixed"]);
  const states = new Map([...own, ...(page.ticks.get(subject()) ?? [])]);
  return new Map([...states].filter(([, state]) => state !== "false"));
}

export const ticked = (state = "true") => [...ticks()].filter(([, own]) => own === state).map(([name]) => name);

const stored = () => new Map(page.view === "review" ? page.ticks.get("review") : ticks());

export function toggle(typed) {
  if (!targets().length) return update({ warning: "Select some images first." });
  if (/[;|]/.test(typed) || isSameClass(typed, NO_CLASS)) {
    return update({ warning: "A class cannot be called none, or hold a ; or a |. Tick one class at a time." });
  }
  const known = [...page.state.classes.map(({ name }) => name), ...ticks().keys()];
  const name = known.find((each) => isSameClass(each, typed)) ?? typed;
  page.ticks.set(subject(), stored().set(name, String(ticks().get(name) !== "true")));
  update({ typed: "", marked: 0, warning: "" });
}

export function save() {
  if (targets().length && !canSave()) return update({ warning: "Tick its classes first, or press − if it has none." });
  if (page.view === "one") page.ticks.set(subject(), stored());
  give(ticked().join(";") || NO_CLASS, { keep: ticked("mixed") });
}

export const saveNone = () => give(NO_CLASS);
