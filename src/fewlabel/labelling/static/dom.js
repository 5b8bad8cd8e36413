// Building elements. Users' text reaches the page only as text nodes and properties.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Rebuilding what has not changed would lose the focus, a selection, or a click under way.
export function fill(id, content, build) {
  const key = JSON.stringify(content);
  if ($(id).filledWith !== key) $(id).replaceChildren(...build());
  $(id).filledWith = key;
}

export const write = (id, text) => fill(id, text ?? "", () => (text ? [text] : []));

export const percent = (share) => `${Math.min(Math.round(100 * share), share < 1 ? 99 : 100)}%`;

export const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
