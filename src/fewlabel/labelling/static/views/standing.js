// How far the labelling has come: the counts, the estimate, and what to do next.

import { hasManyClasses } from "../choices.js";
import { $, percent, write } from "../dom.js";
import { page } from "../page.js";

function accuracy({ accuracy, low, high }) {
  const { score } = page.state;
  return `${score[0].toUpperCase()}${score.slice(1)} about ${percent(accuracy)} (${percent(low)} to ${percent(high)})`;
}

let hadRoom = null;

// The details give way to a long list of classes, unless the user opens them.
function makeRoom() {
  const hasRoom = !hasManyClasses() && matchMedia("(min-width: 721px) and (min-height: 521px)").matches;
  if (hasRoom !== hadRoom) $("standing").open = hadRoom = hasRoom;
}

export function drawStanding() {
  const { labels, images, file, title, estimate, basis, advice, command, may_stop, progress, is_current } = page.state;
  write("count", `${labels.toLocaleString()} of ${images.toLocaleString()} labelled`);
  write("saved", page.unsaved ? "Saving…" : `Saved in ${file}`);
  write("estimate", estimate ? accuracy(estimate) : title);
  write("basis", basis);
  write("verdict", may_stop ? "You can stop" : "Keep going");
  $("verdict").classList.toggle("stop", may_stop);
  write("advice", advice);
  write("command", command);
  write("progress", page.finished ? "" : progress);
  $("estimate").classList.toggle("stale", Boolean(estimate) && !is_current);
  makeRoom();
}
