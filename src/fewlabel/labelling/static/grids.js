// Many images at once: the model's guesses for one class, similar images, or unfamiliar ones.

import { $ } from "./dom.js";
import { page, pointed, selection, targets, update } from "./page.js";
import { putFirst } from "./queue.js";
import { ask, inTurn } from "./server.js";

export const LEAST_TILE_PX = 88;
const MOST_TILES = { surest: 48, unsure: 24, similar: 24, unfamiliar: 48 };

// As many as can be seen without scrolling, since all of them get the answer.
function room(kind) {
  const across = (length) => Math.max(2, Math.floor(length / LEAST_TILE_PX));
  return Math.min(MOST_TILES[kind], across($("grid").clientWidth) * across($("grid").clientHeight));
}

// Beside the server's request, `asked` may hold a `guess` to offer, and `areFew` if most will not belong.
export function openGrid(asked) {
  const { guess = null, areFew = asked.kind === "unfamiliar", ...request } = asked;
  const isRetry = page.view === "grid" && page.asked === asked;
  page.ticks.delete("grid");
  update({ view: "grid", asked, grid: isRetry ? page.grid : null, selected: new Map(), zoomed: null, marked: 0 });
  request.size = room(asked.kind);
  inTurn(async () => {
    const found = await ask("grid", request);
    if (page.view !== "grid" || page.asked !== asked || page.grid?.items.length) return;
    putFirst(found.blind);
    if (found.blind.length) return update({ view: "one" });
    const grid = { ...found, label: found.label ?? guess, shownAt: performance.now() };
    update({ grid, selected: selection(areFew ? [] : found.items) });
  }).catch((error) => update({ failure: error.message }));
}

export const showGuesses = () => page.state.has_grids && openGrid({ kind: "surest" });

// The grid that follows this one, once `items` have been given the `label`.
export function nextAfter(items, label, isNewClass) {
  const { asked, grid } = page;
  const ids = items.map(({ id }) => id);
  const areFew = 2 * items.length < grid.items.length;
  if (asked.kind === "similar") return { kind: "similar", examples: [...asked.examples, ...ids], label, areFew };
  if (isNewClass && asked.kind === "unfamiliar") return { kind: "similar", examples: ids, label, areFew };
  return { kind: asked.kind, label: asked.label, after: grid.label };
}

export function passOver() {
  const { asked, grid } = page;
  if (!grid?.items.length) return;
  const takesTurns = grid.counts.length > 1 && !asked.label;
  openGrid({ ...asked, ...(takesTurns ? { after: grid.label } : { start: grid.start + grid.items.length }) });
}

export function findSimilar() {
  const items = page.view !== "one" && pointed() ? [pointed()] : targets();
  if (!page.state.has_grids || !items.length || items[0].blind) return;
  openGrid({ kind: "similar", examples: items.map(({ id }) => id), guess: items[0].guesses?.[0]?.label });
}
