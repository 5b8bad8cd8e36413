// The order of the images. The next few are fixed and fetched ahead, so a key shows one at once.

import { classesIn } from "./matching.js";
import { page } from "./page.js";

export const AHEAD = 3; // images whose place is fixed; the server may reorder the rest
const decided = new Set(); // here, and perhaps not yet known to the server

export const isDecided = ({ id }) => decided.has(id);

export const held = () => new URLSearchParams(page.queue.slice(0, AHEAD).map(({ id }) => ["held", id]));

export function advance(items) {
  items.forEach(({ id }) => decided.add(id));
  page.queue = page.queue.filter((item) => !isDecided(item));
}

export function putFirst(items) {
  items.forEach(({ id }) => decided.delete(id));
  page.queue = [...items, ...page.queue.filter(({ id }) => !items.some((item) => item.id === id))];
}

export function takeQueue({ queue, held, classes, toggles }) {
  if (!page.unsaved) decided.clear();
  const latest = new Map([...queue, ...held].map((item) => [item.id, item]));
  // The guess on show must not change under a finger that is about to accept it.
  const isClass = (own) => classes.some(({ name }) => name === own);
  const stands = ({ guesses }) =>
    guesses.length && guesses.flatMap(({ label }) => (toggles ? classesIn(label) : label)).every(isClass);
  const ahead = page.queue
    .slice(0, AHEAD)
    .map((item, at) => ({ ...item, ...latest.get(item.id), ...(!at && stands(item) && { guesses: item.guesses }) }))
    .filter((item) => item.free || page.unsaved);
  const isNew = (item) => !isDecided(item) && !ahead.some(({ id }) => id === item.id);
  page.queue = [...ahead, ...queue.filter(isNew)];
}
