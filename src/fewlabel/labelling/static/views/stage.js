// The image on show, or what is said when there is none.

import { $, counted, element, fill, write } from "../dom.js";
import { toggleZoom } from "../navigation.js";
import { page, targets } from "../page.js";
import { AHEAD } from "../queue.js";

const LEAST_ZOOMED_WIDTH = 1024;
const MOST_KEPT = 30;
const pictures = new Map();

function picture(item, size) {
  const src = `image/${item.id}/${size}`;
  if (!pictures.has(src)) {
    const image = element("img", { src, alt: item.name, onclick: toggleZoom });
    image.onerror = () => (image.alt = `${item.name} cannot be read. Skip it.`);
    image.decode().catch(() => {}); // onerror tells of a failure
    pictures.set(src, image);
  }
  return pictures.get(src);
}

const uncached = (item, size) => element("img", { src: `image/${item.id}/${size}`, alt: item.name, onclick: toggleZoom });

function magnified(item, size) {
  const image = uncached(item, size);
  image.onload = () => {
    image.style.width = `${Math.max(image.naturalWidth, LEAST_ZOOMED_WIDTH)}px`;
    image.scrollIntoView({ block: "center", inline: "center" });
  };
  return image;
}

function ending() {
  const { file, skipped, command } = page.state;
  if (page.finished) return [`Finished. Your labels are in ${file}.`, command && "The next command is:", command];
  if (page.unsaved) return ["…"];
  if (skipped) return [`No image is left, but for ${counted(skipped, "skipped one")}.`];
  return ["No image is left.", "Review your labels, or finish."];
}

function endingCard([title, text = "", command = ""]) {
  return element("div", {}, element("h2", {}, title), element("p", {}, text), element("code", { textContent: command }));
}

export function drawStage() {
  const item = page.zoomed ?? targets().at(-1);
  const shown = page.view === "one" || page.zoomed;
  $("stage").hidden = !shown;
  $("stage").classList.toggle("zoomed", Boolean(page.zoomed));
  $("caption").hidden = page.view === "grid" && !shown;
  write("name", item?.name);
  write("origin", page.view === "review" ? item?.label : page.view === "one" ? item?.origin : "");
  if (!shown) return;
  // The evidence changes with the model's guess, and an image of a random sample has none.
  const evidence = page.evidence && item && !item.blind && `evidence?guess=${encodeURIComponent(item.guesses?.[0]?.label ?? "")}`;
  fill("stage", item ? [item.id, Boolean(page.zoomed), evidence] : ending(), () => {
    if (!item) return [endingCard(ending())];
    if (page.zoomed) return [magnified(item, evidence || "full")];
    return [evidence ? uncached(item, evidence) : picture(item, "large")];
  });
  if (!page.finished) page.queue.slice(0, 2 * AHEAD).forEach((next) => picture(next, "large"));
  for (const src of [...pictures.keys()].slice(0, -MOST_KEPT)) pictures.delete(src);
}
