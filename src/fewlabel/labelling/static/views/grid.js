// The grid of many images, with its question and the choice of what it shows.

import { $, element, fill, write } from "../dom.js";
import { LEAST_TILE_PX, openGrid } from "../grids.js";
import { page } from "../page.js";
import { spelt } from "../ticks.js";
import { tiles } from "./tiles.js";

const shown = (label) => (page.state.toggles ? spelt(label) : label);

function question() {
  const { asked, grid } = page;
  if (!grid?.items.length) return [];
  if (asked.kind === "unfamiliar") return ["Click any of one class, and name it"];
  if (!grid.label) return ["Click any that do not belong, and then choose the class."];
  const name = element("b", {}, shown(grid.label));
  return asked.areFew ? ["Click those that are ", name] : ["Click any that are not ", name];
}

function whyEmpty() {
  const { asked, state } = page;
  if (state.labels >= state.images) return "Every image has a label.";
  const needsLabels = asked.kind !== "similar" && !state.can_confirm;
  const isAtWork = state.progress || !state.is_current;
  if (needsLabels && (state.classes.length < 2 || !isAtWork)) return "The model needs a few labels first. Give them under Label.";
  if (isAtWork) return "The model is at work. Images will come here soon.";
  return "The model has no more to show here. Go to Label for the images that are left.";
}

// As many columns as make the tiles largest. If that is too small, the grid scrolls.
function columns(count) {
  const { clientWidth: width, clientHeight: height } = $("grid");
  const side = (across) => Math.min(width / across, height / Math.ceil(count / across));
  const fitting = Array.from({ length: Math.max(2, Math.floor(width / LEAST_TILE_PX)) }, (_, at) => at + 1);
  return fitting.reduce((best, across) => (side(across) >= side(best) ? across : best));
}

function drawChoices() {
  const { asked, grid } = page;
  $("kind").value = asked.kind;
  $("guessed").hidden = asked.kind !== "surest" && asked.kind !== "unsure";
  if (!grid) return;
  const option = ([label, count]) => element("option", { value: label }, `${shown(label)} (${count.toLocaleString()})`);
  fill("guessed", grid.counts, () => [element("option", { value: "" }, "Each class in turn"), ...grid.counts.map(option)]);
  $("guessed").value = grid.counts.some(([label]) => label === asked.label) ? asked.label : "";
}

export function drawGrid() {
  const items = page.grid?.items ?? [];
  $("grid").hidden = $("grid-bar").hidden = page.view !== "grid" || Boolean(page.zoomed);
  if ($("grid").hidden) return;
  drawChoices();
  $("grid").classList.toggle("picking", Boolean(page.asked.areFew) || page.asked.kind === "unfamiliar");
  fill("question", [page.asked, page.grid?.label, items.length], question);
  $("grid").style.setProperty("--columns", items.length ? columns(Math.max(items.length, 6)) : 1);
  if (!page.grid) write("grid", "");
  else fill("grid", items.length ? items : whyEmpty(), () => (items.length ? tiles(items) : [element("p", {}, whyEmpty())]));
}

function choose({ target }) {
  target.blur();
  openGrid({ kind: $("kind").value, label: $("guessed").value || null });
}

$("kind").onchange = $("guessed").onchange = choose;
