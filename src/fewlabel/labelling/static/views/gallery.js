// The labelled images: the doubtful ones, the latest, the skipped ones, and then each class.

import { $, element, fill } from "../dom.js";
import { page, redraw } from "../page.js";
import { spelt } from "../ticks.js";
import { openEditor } from "./editor.js";
import { tiles } from "./tiles.js";

const AT_FIRST = 24; // images of a section; each "more" shows four times as many
const limits = {};

const shown = (label) => (page.state.toggles ? spelt(label) : label);
const given = ({ label }) => [element("small", { title: label }, shown(label))];
const likelier = ({ likely }) => (likely ? [element("small", { className: "likely", title: likely }, `${likely}?`)] : []);

function section(id, title, items, captions, ...controls) {
  const limit = limits[id] ?? AT_FIRST;
  const heading = element("h2", {}, title, element("small", {}, items.length.toLocaleString()), ...controls);
  const made = tiles(items.slice(0, limit), captions);
  if (items.length > limit) {
    const onclick = () => ((limits[id] = 4 * limit), redraw());
    made.push(element("button", { onclick }, `${(items.length - limit).toLocaleString()} more…`));
  }
  const whole = element("section", {}, heading, element("div", { className: "tiles" }, ...made));
  whole.dataset.section = id;
  return whole;
}

function sections({ doubtful, latest, skipped, classless, classes }) {
  const special = [
    ["doubtful", "Doubtful: correct them, or give the same class again", doubtful, (item) => [...given(item), ...likelier(item)]],
    ["latest", "Your latest answers", latest, given],
    ["skipped", "Skipped", skipped, () => []],
    ["classless", "None of the classes", classless, likelier],
  ];
  const editing = (name) => element("button", { onclick: () => openEditor(name) }, "Edit class");
  return [
    ...special.filter(([, , items]) => items.length).map((parts) => section(...parts)),
    ...classes.map(({ name, images }) => section(`class ${name}`, name, images, likelier, editing(name))),
  ];
}

export function drawGallery() {
  $("gallery").hidden = page.view !== "review" || Boolean(page.zoomed);
  if (page.view !== "review" || !page.gallery) return;
  // The model's second thoughts wait while the user is choosing among the pictures.
  if (page.selected.size && $("gallery").limits === JSON.stringify(limits)) return;
  $("gallery").limits = JSON.stringify(limits);
  fill("gallery", [page.gallery.revision, limits], () => {
    const made = sections(page.gallery);
    return made.length ? made : [element("p", { className: "soft" }, "Nothing is labelled yet.")];
  });
}
