// Small pictures that a click selects.

import { $, element } from "../dom.js";
import { select } from "../navigation.js";
import { page } from "../page.js";

// A click with Shift takes in all since the click before.
export function tiles(items, captions = () => []) {
  let previous = null;
  return items.map((item, at) => {
    const picture = element("img", { loading: "lazy", src: `image/${item.id}/small`, alt: item.name });
    const tile = element("button", { className: "tile", title: item.name, value: item.id, item }, picture, ...captions(item));
    tile.onclick = (event) => {
      const from = event.shiftKey ? (previous ?? at) : at;
      previous = at;
      select(items.slice(Math.min(from, at), Math.max(from, at) + 1), !page.selected.has(item.id));
    };
    return tile;
  });
}

let focused = null; // the place of the tile that the keyboard is on

const placeOf = (tile) => ({
  id: tile.value,
  section: tile.closest("section").dataset.section,
  at: [...document.querySelectorAll(".tile")].indexOf(tile),
});

document.addEventListener("focusin", ({ target }) => {
  if (target.matches(".tile")) focused = target.matches(":focus-visible") ? placeOf(target) : null;
  else if (target !== $("typed")) focused = null;
});
document.addEventListener("pointerdown", () => (focused = null));

// Typing, zooming and rebuilding all take the focus away. If its tile has gone, the next one gets it.
export function keepFocus() {
  if (!focused || document.activeElement !== document.body) return;
  const every = [...document.querySelectorAll(".tile")];
  const same = every.find((tile) => tile.value === focused.id && placeOf(tile).section === focused.section);
  (same ?? every[Math.min(focused.at, every.length - 1)])?.focus();
}

export function drawSelection() {
  if (page.view === "one") return;
  for (const tile of document.querySelectorAll(".tile")) {
    tile.ariaPressed = String(page.selected.has(Number(tile.value)));
  }
}
