// The next images are fetched ahead, so a key shows one at once while its answer is being saved.
// Users' text reaches the page only through textContent and attributes.

const AHEAD = 3; // images whose place is fixed; the server may reorder the rest
const KEYS = "1234567890";
const LEAST_ZOOMED_WIDTH = 1024;
const $ = (id) => document.getElementById(id);

let state = null; // the server's latest
let classes = []; // its classes, and those that are still on their way to it
let queue = [];
let grid = null; // similar images, each with `chosen`
let zoomed = false;
let finished = false;
let failure = ""; // no key is taken until it has been seen, since the image on show has changed
let lost = ""; // of the latest poll
let unsaved = 0;
let turn = Promise.resolve();
const history = [];
const done = new Set(); // answered here, and perhaps not yet known to the server
const pictures = new Map();

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const percent = (share) => `${Math.round(100 * share)}%`;

async function ask(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" } };
  const response = await fetch(path, body && { ...post, body: JSON.stringify(body) }).catch(() => null);
  if (response?.ok) return response.json();
  const explained = await response?.json().catch(() => null);
  throw new Error(explained?.error ?? "fewlabel has stopped. Run it again, and open its new address.");
}

// One request at a time, so that an undo cannot overtake its answer.
function inTurn(work) {
  turn = turn.then(work).then(draw);
  return turn;
}

function held() {
  return new URLSearchParams(queue.slice(0, AHEAD).map((item) => ["held", item.id]));
}

function take(latest) {
  state = latest;
  if (!unsaved) {
    classes = latest.classes;
    done.clear();
    queue = queue.filter(({ id }) => !latest.held.some((item) => item.id === id && !item.free));
  }
  const known = new Map([...latest.queue, ...latest.held].map((item) => [item.id, item]));
  // The guess on show must not change under a finger that is about to accept it.
  const fresh = (item, at) => (at === 0 && item.guess ? item : (known.get(item.id) ?? item));
  const ahead = queue.slice(0, AHEAD).map(fresh);
  const isNew = (item) => !done.has(item.id) && !ahead.some((other) => other.id === item.id);
  queue = [...ahead, ...latest.queue.filter(isNew)];
}

function putBack(items) {
  items.forEach((item) => done.delete(item.id));
  queue = [items[0], ...queue.filter((item) => item.id !== items[0].id)];
}

function send(verb, items, label, onFailure) {
  unsaved += 1;
  grid = null;
  zoomed = false;
  draw();
  inTurn(async () => {
    const body = { ids: items.map((item) => item.id), label };
    const latest = await ask(`${verb}?${held()}`, body).catch((error) => {
      failure = `Not saved. ${error.message}`;
      onFailure();
    });
    unsaved -= 1;
    if (latest) take(latest);
  });
}

function decide(verb, label) {
  const items = grid && verb === "answer" ? grid.filter((item) => item.chosen) : queue.slice(0, 1);
  if (failure || !items.length) return;
  items.forEach((item) => done.add(item.id));
  queue = queue.filter((item) => !done.has(item.id));
  history.push(items);
  send(verb, items, label, () => {
    if (history.includes(items)) history.splice(history.indexOf(items), 1);
    putBack(items);
  });
}

function answer(label) {
  if (failure) return;
  if (!classes.some(({ name }) => name === label)) classes = [...classes, { name: label, count: 0 }];
  decide("answer", label);
}

function undo() {
  if (failure || !history.length) return;
  const items = history.pop();
  putBack(items);
  send("undo", items, "", () => {});
}

function dismiss() {
  failure = "";
  draw();
}

function toggleZoom() {
  zoomed = !zoomed && !grid;
  draw();
}

function toggleGrid() {
  const [item] = queue;
  if (grid || !item || state.random) {
    grid = null;
    return draw();
  }
  inTurn(async () => {
    const items = await ask(`similar/${item.id}`).catch((error) => void (failure = error.message));
    if (items && queue[0]?.id === item.id) {
      grid = items.filter(({ id }) => !done.has(id)).map((each) => ({ ...each, chosen: true }));
    }
  });
}

function finish() {
  inTurn(async () => {
    await ask("finish", {}).then(() => (finished = true), (error) => (failure = error.message));
  });
}

function picture(item, size) {
  const src = `image/${item.id}/${size}`;
  if (!pictures.has(src)) {
    const image = element("img", { src, alt: item.name, onclick: size === "small" ? null : toggleZoom });
    image.onerror = () => (image.alt = `${item.name} cannot be read. Skip it.`);
    if (size === "full") {
      image.onload = () => {
        image.style.width = `${Math.max(image.naturalWidth, LEAST_ZOOMED_WIDTH)}px`;
        image.scrollIntoView({ block: "center", inline: "center" });
      };
    }
    image.decode().catch(() => {}); // onerror tells of a failure
    pictures.set(src, image);
  }
  return pictures.get(src);
}

// Rebuilding what has not changed would lose the focus, the scroll position, or a click under way.
function fill(id, content, build) {
  const key = JSON.stringify(content);
  if ($(id).dataset.key !== key) $(id).replaceChildren(...build());
  $(id).dataset.key = key;
}

function drawImages(item) {
  $("stage").hidden = Boolean(grid);
  $("grid").hidden = !grid;
  $("stage").classList.toggle("zoomed", zoomed);
  $("name").textContent = item?.name ?? "";
  const ending = finished ? "Finished. The terminal says what to do next." : "No image is left.";
  fill("stage", [item?.id, zoomed, ending, unsaved && !item], () => [
    item ? picture(item, zoomed ? "full" : "large") : element("p", {}, unsaved ? "…" : ending),
  ]);
  fill("grid", grid?.map(({ id }) => id) ?? [], () =>
    (grid ?? []).map((each) => {
      const button = element("button", { title: each.name, ariaPressed: "true" }, picture(each, "small"));
      button.onclick = () => {
        each.chosen = !each.chosen;
        button.ariaPressed = String(each.chosen);
        draw();
      };
      return button;
    }),
  );
  queue.slice(0, 2 * AHEAD).forEach((next) => picture(next, "large"));
  for (const src of [...pictures.keys()].slice(0, -60)) pictures.delete(src);
}

function prompt(item) {
  if (!item) return "";
  if (grid) {
    const count = grid.filter(({ chosen }) => chosen).length;
    return `Click any that do not belong. Then choose the class of all ${count}.`;
  }
  if (!classes.length) return "What is this? Press N, and type its class.";
  if (!item.guess) return "What is this?";
  const { label, confidence } = item.guess;
  return `The model guesses ${label}${confidence ? ` (${percent(confidence)})` : ""}. Enter agrees.`;
}

function drawClasses(item) {
  const guess = item?.guess?.label;
  fill("classes", classes.map(({ name }) => name), () =>
    classes.map(({ name }, at) =>
      element("button", { onclick: () => answer(name) },
        element("kbd", {}, KEYS[at] ?? "·"), element("span", {}, name), element("small")),
    ),
  );
  classes.forEach(({ name, count }, at) => {
    const button = $("classes").children[at];
    button.classList.toggle("guess", name === guess);
    button.disabled = !item;
    button.lastChild.textContent = count;
  });
  fill("known", classes.map(({ name }) => name), () =>
    classes.map(({ name }) => element("option", { value: name })),
  );
}

function drawStanding() {
  const { estimate, progress: [seen, planned] } = state;
  const labels = state.classes.reduce((sum, { count }) => sum + count, 0);
  $("count").textContent = `${labels.toLocaleString()} of ${state.images.toLocaleString()} labelled`;
  $("saved").textContent = unsaved ? "Saving…" : `Saved in ${state.file}`;
  $("estimate").textContent = estimate
    ? `Estimated accuracy ${percent(estimate.accuracy)} (${Math.round(100 * estimate.low)}–${percent(estimate.high)})`
    : "An estimate of accuracy needs two answers for each of two classes. A grid is one answer.";
  $("caveat").textContent = state.random
    ? "These images are a random sample, shown without guesses."
    : estimate ? "That is on images like these, which are not a random sample." : "";
  $("progress").textContent =
    seen < planned ? `The model has looked at ${seen.toLocaleString()} of ${planned.toLocaleString()} images. Suggestions improve as it goes.` : "";
}

function draw() {
  const problem = (failure && `${failure} Press Esc, or click here, to go on.`) || lost || state?.problem || "";
  Object.assign($("problem"), { hidden: !problem, textContent: problem });
  if (!state) return;
  const item = finished ? undefined : queue[0];
  drawImages(item);
  drawClasses(item);
  drawStanding();
  $("prompt").textContent = prompt(item);
  for (const id of ["skip", "zoom", "typed"]) $(id).disabled = !item;
  $("similar").disabled = !item || state.random;
  $("undo").disabled = finished || !history.length;
  $("finish").disabled = finished;
  $("zoom").ariaPressed = String(zoomed);
  $("similar").ariaPressed = String(Boolean(grid));
}

async function poll() {
  await inTurn(async () => {
    if (finished) return;
    lost = await ask(`state?${held()}`).then((latest) => take(latest) ?? "", (error) => error.message);
  });
  if (!finished) setTimeout(poll, 1000);
}

const actions = {
  s: () => decide("skip", ""),
  u: undo,
  z: toggleZoom,
  g: toggleGrid,
  n: () => $("typed").focus(),
  enter: () => queue[0]?.guess && answer(queue[0].guess.label),
  escape: () => (failure ? dismiss() : grid ? toggleGrid() : zoomed && toggleZoom()),
};

document.onkeydown = (event) => {
  const key = event.key?.toLowerCase();
  if (event.target === $("typed")) return void (key === "escape" && $("typed").blur());
  if (finished || !state || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "enter" && event.target.matches("button")) return; // reached with Tab
  const chosen = key?.length === 1 && classes[KEYS.indexOf(key)];
  const action = chosen ? () => answer(chosen.name) : actions[key];
  if (!action) return;
  event.preventDefault();
  action();
};
// A clicked button would keep the focus, and take the next Enter for itself.
document.onclick = (event) => event.detail && event.target.closest("button")?.blur();
$("new").onsubmit = (event) => {
  event.preventDefault();
  const label = $("typed").value.trim();
  $("typed").value = "";
  $("typed").blur();
  if (label) answer(label);
};
$("problem").onclick = dismiss;
$("skip").onclick = actions.s;
$("undo").onclick = undo;
$("zoom").onclick = toggleZoom;
$("similar").onclick = toggleGrid;
$("finish").onclick = finish;
window.onbeforeunload = (event) => void (unsaved && event.preventDefault());
poll();
