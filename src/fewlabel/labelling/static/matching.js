// Which classes a label holds, and which a few typed letters may mean.

export const NO_CLASS = "none";

// Of a label that may have several.
export const classesIn = (label) => (!label || label === NO_CLASS ? [] : label.split(";"));

const folded = (text) => text.toLowerCase().toUpperCase().toLowerCase(); // which makes ss of ß
// As the server compares classes: two names that are equal in this form are one class.
const spelling = (name) => folded(name.normalize().replace(/\s/g, ""));
const plain = (text) => folded(text).normalize("NFD").replace(/\p{M}/gu, "");
const words = (text) => plain(text).match(/\p{L}+|\p{N}+/gu) ?? [];
const wordsOfName = (name) => words(`${name} ${name.replace(/(\p{Ll})(\p{Lu})/gu, "$1 $2")}`);

export const isSameClass = (one, other) => spelling(one) === spelling(other);

// The closest kind of match comes first.
const MATCHES = [
  isSameClass,
  (name, typed) => plain(name).startsWith(plain(typed)),
  (name, typed) => words(typed).length && words(typed).every((word) => wordsOfName(name).includes(word)),
  (name, typed) =>
    words(typed).length && words(typed).every((part) => wordsOfName(name).some((word) => word.startsWith(part))),
  (name, typed) => plain(name).includes(plain(typed)),
];

export function matching(classes, typed) {
  const byName = classes.toSorted((a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }));
  return [...new Set(MATCHES.flatMap((matches) => byName.filter(({ name }) => matches(name, typed))))];
}
