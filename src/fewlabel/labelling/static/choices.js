// The classes on offer for the image on show, and which of them Enter gives.

import { give } from "./actions.js";
import { isSameClass, matching } from "./matching.js";
import { page, targets, update } from "./page.js";
import { save, ticks, toggle } from "./ticks.js";

const FEW_CLASSES = 10;

export const hasManyClasses = () => page.state.classes.length > FEW_CLASSES;

export const typedName = () => page.typed.trim();

// What a class's key or button does.
export const choose = (name) => (page.state.toggles ? toggle(name) : give(name));

// A new class is listed as soon as it is ticked, though the server learns of it only when it is saved.
function classes() {
  const known = page.state.classes;
  const fresh = page.state.toggles ? [...ticks().keys()].filter((own) => !known.some(({ name }) => name === own)) : [];
  return [...known, ...fresh.map((name) => ({ name, key: "", count: 0 }))];
}

export const listed = () => (typedName() ? matching(classes(), typedName()) : classes());

export const isNewName = () =>
  Boolean(typedName()) && !classes().some(({ name }) => isSameClass(name, typedName()));

export function guesses() {
  if (page.view === "grid") return page.grid?.label && page.grid.items.length ? [{ label: page.grid.label }] : [];
  const [item] = page.view === "review" ? [] : targets();
  return item?.guesses.slice(0, hasManyClasses() ? 3 : 1) ?? [];
}

const onOffer = () => (typedName() ? listed().map(({ name }) => name) : guesses().map(({ label }) => label));

export function moveMark(step) {
  update({ marked: Math.max(0, Math.min(page.marked + step, onOffer().length - 1)) });
}

// This never makes a class.
export function giveMarked() {
  if (page.state.toggles && !typedName()) return save();
  const label = onOffer()[page.marked];
  if (label !== undefined) choose(label);
  else if (typedName()) update({ warning: "No class matches. Shift+Enter makes a new one, and Esc starts again." });
  else update({ warning: "There is no guess to accept. Choose a class." });
}

export function giveTyped() {
  if (typedName()) choose(typedName());
}
