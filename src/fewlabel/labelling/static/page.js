// All that the page knows. Actions change it and call redraw(); the views only read it.

export const page = {
  state: null, // the server's latest
  queue: [], // the image on show, and those that follow
  view: "one", // or "grid", or "review"
  asked: null, // the kind of grid on show; in the view "one", the kind to go back to after this image
  grid: null, // the images of the view "grid", once they have come
  gallery: null, // those of the view "review"
  selected: new Map(), // images by id, in either of these views
  zoomed: null, // the image that is magnified
  evidence: false, // whether a single image glows where it speaks for the model's guess
  typed: "",
  marked: 0, // which of the classes on offer Enter gives
  ticks: new Map(), // with --multi-label, those that the user has changed: see ticks.js
  warning: "", // why a key or click did nothing
  sending: null, // the last action, until the server tells of it
  unsaved: 0,
  waiting: 0, // for so many actions that may change which image is on show
  failure: "", // no answer is taken until it has been seen, since the image on show has changed
  unreachable: "", // why the latest poll failed
  finished: false,
};

export const redraw = () => document.dispatchEvent(new Event("redraw"));

export function update(changes) {
  Object.assign(page, changes);
  redraw();
}

export const selection = (items) => new Map(items.map((item) => [item.id, item]));

// The images that a class would be given to.
export function targets() {
  if (page.finished) return [];
  return page.view === "one" ? page.queue.slice(0, 1) : [...page.selected.values()];
}

// The image of the tile that has the keyboard's focus, or else of the one under the pointer.
export const pointed = () => (document.querySelector(".tile:focus") ?? document.querySelector(".tile:hover"))?.item;
