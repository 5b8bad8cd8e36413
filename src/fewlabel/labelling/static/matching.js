// Which classes a few typed letters may mean.

// As the server compares classes: two names that are equal in this form are one class.
const spelling = (name) => name.normalize().replace(/\s/g, "").toLowerCase();
const plain = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();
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
