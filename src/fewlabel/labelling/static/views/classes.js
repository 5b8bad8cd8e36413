// The model's guesses, the box to type in, and the list of classes.

import { choose, giveTyped, guesses, hasManyClasses, isNewName, listed, typedName } from "../choices.js";
import { $, counted, element, fill, percent, write } from "../dom.js";
import { page, targets } from "../page.js";
import { ticks } from "../ticks.js";
import { drawAnswer, togglesHint } from "./toggles.js";

const LONGEST_IN_COLUMNS = 40; // characters of a name
const LABELS_BEFORE_GRIDS = 20;

function classButton(name, key, note, onclick = () => choose(name)) {
  const badge = element("kbd", { textContent: key ?? "", className: /^\d$/.test(key) ? "digit" : "" });
  const parts = [badge, element("span", {}, name), element("small", {}, note)];
  return element("button", { className: "class", title: name, onclick }, ...parts);
}

function question() {
  const count = targets().length;
  if (page.view === "review") return count ? `Choose the class of ${counted(count, "image")}.` : "Select images to change.";
  if (page.view === "grid") return count ? `Choose the class of ${counted(count, "image")}.` : "";
  if (count && targets()[0].blind) return "What is this? It tests the model, so no guess is shown.";
  return count ? "What is this?" : "";
}

function hint() {
  if (typedName()) return listed().length ? `Enter ${page.state.toggles ? "ticks" : "gives"} the marked class, and ↑ ↓ move the mark.` : "";
  if (page.state.toggles) return togglesHint();
  if (page.view === "grid") return "A digit or a name gives another class. Space zooms the image that you point at.";
  if (page.view === "review") return "Click pictures to select them, or a run of them with Shift.";
  if (!targets().length) return "";
  if (!page.state.classes.length) return "Type its class. Shift+Enter makes a new class.";
  const isTime = page.state.can_confirm && page.state.labels >= LABELS_BEFORE_GRIDS && !page.asked;
  return isTime ? "Confirm, at the top, is quicker now: it shows many guesses at once." : "Press a digit, or type a few letters.";
}

function drawGuesses() {
  const shown = guesses();
  const marked = typedName() ? null : page.marked;
  fill("guesses", [shown, marked, question(), targets().length], () => {
    if (!shown.length) return [element("p", {}, question())];
    return shown.map(({ label, confidence }, at) => {
      const chance = confidence === null ? (at ? "" : "a guess") : percent(confidence);
      const note = page.view === "grid" ? `for ${counted(targets().length, "image")}` : chance;
      const button = classButton(label, at === marked ? "Enter" : "", note);
      button.classList.toggle("marked", at === marked);
      return button;
    });
  });
}

function drawList() {
  const classes = listed();
  $("classes").classList.toggle("columns", hasManyClasses() && !typedName());
  fill("classes", [classes.map(({ name, key }) => [name, key]), typedName()], () => {
    const buttons = classes.map(({ name, key }) => classButton(name, key, ""));
    if (!isNewName()) return buttons;
    const maker = classButton(`New class “${typedName()}”`, "Shift Enter", "", giveTyped);
    maker.classList.add("new");
    return [...buttons, maker];
  });
  const states = page.state.toggles && ticks();
  classes.forEach(({ name, count }, at) => {
    const button = $("classes").children[at];
    button.lastChild.textContent = count.toLocaleString();
    button.classList.toggle("long", name.length > LONGEST_IN_COLUMNS);
    if (states) button.ariaPressed = states.get(name) ?? "false";
    button.disabled = !targets().length;
    const isMarked = Boolean(typedName()) && at === page.marked;
    if (isMarked && !button.matches(".marked")) button.scrollIntoView({ block: "nearest" });
    button.classList.toggle("marked", isMarked);
  });
}

export function drawClasses() {
  document.querySelector("main").classList.toggle("many", hasManyClasses());
  document.querySelector("main").classList.toggle("toggles", page.state.toggles);
  if ($("typed").value !== page.typed) {
    $("typed").value = page.typed;
    $("typed").blur(); // the digits are keys again
  }
  $("typed").disabled = page.finished;
  write("hint", page.warning || hint());
  $("hint").classList.toggle("warning", Boolean(page.warning));
  (page.state.toggles ? drawAnswer : drawGuesses)();
  drawList();
}
