// The dialog that renames, merges and removes classes.

import { sendAndReload } from "../actions.js";
import { $, counted, element } from "../dom.js";
import { page } from "../page.js";

const option = ({ name, count }) => element("option", { value: name }, `${name} (${counted(count, "label")})`);

function showClass() {
  const others = page.state.classes.filter(({ name }) => name !== $("edited").value);
  $("merged-into").replaceChildren(element("option", { value: "" }, "Choose…"), ...others.map(option));
  $("new-name").value = $("edited").value;
  $("refusal").textContent = "";
}

export function openEditor(name) {
  $("edited").replaceChildren(...page.state.classes.map(option));
  if (name) $("edited").value = name;
  showClass();
  $("editor").showModal();
}

function submitting(verb, label) {
  return (event) => {
    event.preventDefault();
    if (page.waiting) return;
    sendAndReload(verb, { old: $("edited").value, label: label() }).then(
      () => $("editor").close(),
      (error) => ($("refusal").textContent = error.message),
    );
  };
}

$("edited").onchange = showClass;
$("editor").onclose = () => document.activeElement.blur(); // or Enter would open it again
$("rename").onsubmit = submitting("rename", () => $("new-name").value);
$("merge").onsubmit = submitting("merge", () => $("merged-into").value);
$("remove").onsubmit = submitting("remove", () => "");
