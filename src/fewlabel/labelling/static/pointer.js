// A double click counts once, whatever has come under the pointer since its first half.

const DOUBLE_MS = 300; // for taps, which browsers do not always count
const DOUBLE_PX = 12;
let previous = null;

export function onClick(event) {
  const button = event.target.closest("button");
  if (!event.detail) return; // made by a key
  const isNear = previous && Math.hypot(event.x - previous.x, event.y - previous.y) < DOUBLE_PX;
  const isSecond = event.detail === 2 || (isNear && event.timeStamp - previous.timeStamp < DOUBLE_MS);
  previous = event;
  if (!button) return;
  if (!button.closest("dialog")) button.blur(); // or it would take the next Enter for itself
  if (isSecond && !("repeats" in button.dataset)) {
    event.stopPropagation();
    event.preventDefault();
  }
}
