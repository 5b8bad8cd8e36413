// Keeping the page and the server in step: sending actions, and polling for other changes.

import { openGrid } from "./grids.js";
import { page, redraw, update } from "./page.js";
import { held, putFirst, takeQueue } from "./queue.js";
import { ask, inTurn } from "./server.js";

const POLL_MS = 1000;

async function take(state) {
  page.state = state;
  putFirst(state.returned ?? []);
  takeQueue(state);
  if (!page.unsaved) page.sending = null;
  if (page.view === "review" && page.gallery?.revision !== state.revision) {
    page.gallery = await ask("gallery").catch(() => page.gallery); // the next poll says why
  }
}

// Rejects with the server's reason if the action was not carried out.
export function send(verb, body = {}) {
  page.unsaved += 1;
  redraw();
  return inTurn(async () => {
    const state = await ask(`${verb}?${held()}`, body).finally(() => (page.unsaved -= 1));
    await take(state);
    redraw();
  });
}

export function refresh() {
  return inTurn(async () => {
    if (page.finished) return;
    try {
      await take(await ask(`state?${held()}`));
      update({ unreachable: "" });
    } catch (error) {
      update({ unreachable: error.message });
    }
  });
}

export async function poll() {
  await refresh();
  if (page.view === "grid" && page.grid?.items.length === 0 && !page.unreachable) openGrid(page.asked);
  if (!page.finished) setTimeout(poll, POLL_MS);
}
