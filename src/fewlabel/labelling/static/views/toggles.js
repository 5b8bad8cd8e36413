// With --multi-label: what Enter would save, and the ticks in the list of classes.

import { counted, element, fill } from "../dom.js";
import { NO_CLASS } from "../matching.js";
import { page, targets } from "../page.js";
import { areTouched, canSave, save, saveNone, spelt, ticked } from "../ticks.js";

function button(key, text, note, onclick) {
  const parts = [element("kbd", {}, key), element("span", {}, text), element("small", {}, note)];
  return element("button", { className: "class", title: text, onclick }, ...parts);
}

function answer() {
  const mixed = ticked("mixed").length;
  const rest = mixed ? [`${counted(mixed, "other")} as they are`] : [];
  return [...ticked(), ...rest].join(", ") || spelt(NO_CLASS);
}

export function drawAnswer() {
  const count = targets().length;
  const question = count ? "Which classes are in it?" : page.view === "review" ? "Select images to change." : "";
  const note = areTouched() || page.view === "review" ? "save" : "a guess";
  fill("guesses", [canSave() && answer(), note, question, Boolean(page.typed)], () => {
    const saving = button(page.typed ? "" : "Enter", answer(), note, save);
    saving.classList.toggle("marked", !page.typed);
    const none = button("−", spelt(NO_CLASS), "", saveNone);
    none.disabled = !count;
    return [canSave() ? saving : element("p", {}, question), none];
  });
}

export function togglesHint() {
  if (page.view === "review" && !targets().length) return "Click pictures to select them, or a run of them with Shift.";
  if (page.view === "grid") return `Enter saves the ticked classes for the ${targets().length} selected images.`;
  if (!targets().length) return "";
  if (!page.state.classes.length) return "Type each class, and press Shift+Enter to make it. Then Enter saves them all.";
  return "Tick every class with its digit, or a few letters. Enter saves them.";
}
