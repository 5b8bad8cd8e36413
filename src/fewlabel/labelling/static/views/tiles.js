// Small pictures that a click selects, and the grid of similar ones.

import { $, element, fill } from "../dom.js";
import { select } from "../navigation.js";
import { page } from "../page.js";

// A click with Shift takes in all since the click before.
export function tiles(items, captions = () => []) {
  let previous = null;
  return items.map((item, at) => {
    const picture = element("img", { loading: "lazy", src: `image/${item.id}/small`, alt: item.name });
    const tile = element("button", { className: "tile", title: item.name, value: item.id }, picture, ...captions(item));
    tile.onclick = (event) => {
      const from = event.shiftKey ? (previous ?? at) : at;
      previous = at;
      select(items.slice(Math.min(from, at), Math.max(from, at) + 1), !page.selected.has(item.id));
    };
    return tile;
  });
}

export function drawGrid() {
  $("grid").hidden = page.view !== "similar" || page.zoomed;
  fill("grid", page.similar.map(({ id }) => id), () => tiles(page.similar));
}

export function drawSelection() {
  if (page.view === "one") return;
  for (const tile of document.querySelectorAll(".tile")) {
    tile.ariaPressed = String(page.selected.has(Number(tile.value)));
  }
}
