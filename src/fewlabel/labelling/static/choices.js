// The classes on offer for the image on show, and which of them Enter gives.

import { give } from "./actions.js";
import { isSameClass, matching } from "./matching.js";
import { page, targets, update } from "./page.js";

const FEW_CLASSES = 10;

export const hasManyClasses = () => page.state.classes.length > FEW_CLASSES;

export const typedName = () => page.typed.trim();

export const listed = () => (typedName() ? matching(page.state.classes, typedName()) : page.state.classes);

export const isNewName = () =>
  Boolean(typedName()) && !page.state.classes.some(({ name }) => isSameClass(name, typedName()));

export function guesses() {
  const [item] = page.view === "review" ? [] : targets();
  return item?.guesses.slice(0, hasManyClasses() ? 3 : 1) ?? [];
}

const onOffer = () => (typedName() ? listed().map(({ name }) => name) : guesses().map(({ label }) => label));

export function moveMark(step) {
  update({ marked: Math.max(0, Math.min(page.marked + step, onOffer().length - 1)) });
}

// This never makes a class.
export function giveMarked() {
  const label = onOffer()[page.marked];
  if (label !== undefined) give(label);
  else if (typedName()) update({ warning: "No class matches. Shift+Enter makes a new one, and Esc starts again." });
  else update({ warning: "There is no guess to accept. Choose a class." });
}

export function giveTyped() {
  if (typedName()) give(typedName());
}
