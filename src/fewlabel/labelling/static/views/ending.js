// The dialog of Finish, which can save the model and then shows its report.

import { finish } from "../actions.js";
import { $, write } from "../dom.js";
import { page, update } from "../page.js";
import { send } from "../sync.js";

export function openEnding() {
  if (page.state.may_save && !page.unreachable) $("ending").showModal();
  else finish();
}

export function drawEnding() {
  const { model, progress, file } = page.state;
  if (model.is_saving && !$("ending").open && !page.finished) $("ending").showModal(); // after a reload
  if (model.is_saved && !page.finished) {
    page.finished = true;
    return model.has_report ? location.assign("report") : finish();
  }
  if (page.finished) return $("ending").close();
  const wait = progress ? " It must first finish learning from the images, which can take ten minutes or so." : "";
  const saving = progress || `The model is being fitted to your labels${model.stage}.`;
  write("ending-text", `Your labels are in ${file}. The model can be saved in ${model.folder}.${wait}`);
  write("ending-progress", model.is_saving ? `${saving} The report opens here when it is saved.` : model.problem);
  $("save").disabled = $("go-on").disabled = model.is_saving;
}

$("save").onclick = () =>
  send("save").catch((error) => {
    $("ending").close();
    update({ failure: error.message });
  });
$("leave").onclick = finish;
$("go-on").onclick = () => $("ending").close();
$("ending").oncancel = (event) => void (page.state.model.is_saving && event.preventDefault());
$("ending").onclose = () => document.activeElement.blur(); // or Enter would open it again
