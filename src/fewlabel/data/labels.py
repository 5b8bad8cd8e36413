"""Labels, from a CSV file or from a folder of class folders."""

import csv
import hashlib
import io
import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fewlabel.data.scan import EXTENSIONS, Images, fingerprint, scan, spread
from fewlabel.data.tables import unprotect
from fewlabel.errors import InputError, first_line, some_of


@dataclass(frozen=True)
class Labelled:
    images: dict[str, Path]
    labels: dict[str, str]  # by the same names

    def __len__(self) -> int:
        return len(self.images)

    def only(self, names: Iterable[str]) -> "Labelled":
        images = {name: self.images[name] for name in names}
        return Labelled(images, {name: self.labels[name] for name in images})

    def under(self, prefix: str) -> "Labelled":
        """The same images, with `prefix` at the start of their names."""
        return Labelled(
            {prefix + name: path for name, path in self.images.items()},
            {prefix + name: label for name, label in self.labels.items()},
        )

    def by_turns(self) -> "Labelled":
        """Reordered so that the classes take turns, and any first part holds them evenly."""
        seen: Counter[str] = Counter()
        turn = {}
        for name in spread(self.images, seed=0):
            turn[name] = seen[self.labels[name]]
            seen[self.labels[name]] += 1
        return self.only(sorted(turn, key=turn.__getitem__))

    def of(self, names: Iterable[str]) -> list[str]:
        return [self.labels[name] for name in names]

    def counts(self) -> dict[str, int]:
        return dict(sorted(Counter(self.labels.values()).items()))

    def numbers(self) -> dict[str, int]:
        """Each image's class, as its place among the sorted class names."""
        index = {label: number for number, label in enumerate(self.counts())}
        return {name: index[label] for name, label in self.labels.items()}

    def fingerprint(self) -> str:
        content = json.dumps([fingerprint(self.images), self.labels])
        return hashlib.sha256(content.encode()).hexdigest()[:16]


def read_class_folders(folder: Path) -> Labelled:
    """Label each image with the name of its top folder."""
    images = scan(folder)
    if loose := [name for name in images if "/" not in name]:
        raise InputError(
            f"{folder} should hold one folder for each class, but {some_of(loose, limit=3)} "
            "lie outside any. Move them into class folders."
        )
    return Labelled(images, {name: composed(name.partition("/")[0]) for name in images})


def read_labels(source: Path, images: Images, folder: Path) -> Labelled:
    """Read `source`, for the `images` found in `folder`. Images there keep their names."""
    if not source.exists():
        raise InputError(
            f"{source} does not exist. Give --labels a CSV file with the columns path,label, "
            "or a folder of class folders."
        )
    if source.is_file():
        labels = _read_table(source, images, folder)
        return Labelled({name: images[name] for name in labels}, labels)
    found = read_class_folders(source)
    outside = f"({source.resolve().name})"  # the same however the folder's path was spelt
    known = {path: name for name, path in images.items()}
    paths, labels = {}, {}
    for inner, path in found.images.items():
        name = known.get(path, f"{outside}/{inner}")
        if labels.setdefault(name, found.labels[inner]) != found.labels[inner]:
            raise InputError(f"{name!r} is in two class folders of {source}. Remove one link.")
        paths[name] = path
    return Labelled(paths, labels)


def require_two_classes(labelled: Labelled, source: Path | str) -> None:
    if len(classes := labelled.counts()) < 2:
        found = f"only one class, {some_of(classes)}" if classes else "no labels"
        raise InputError(
            f"Among its readable images, {source} has {found}. "
            "Label images of at least two classes."
        )


def unknown_class_notes(test: Labelled, train: Labelled, source: Path) -> list[str]:
    """A note on test classes that have no label, if any; an error if none has one."""
    if not test.counts().keys() & train.counts().keys():
        raise InputError(
            f"The class folders of {source} ({some_of(test.counts())}) match none of the labels "
            f"({some_of(train.counts())}). Rename them, or give --test another folder."
        )
    unknown = sorted(test.counts().keys() - train.counts().keys())
    return [f"Test classes with no label count as errors: {some_of(unknown)}."] if unknown else []


def composed(text: str) -> str:
    """One spelling for accented letters: macOS stores names with the accents separate."""
    return unicodedata.normalize("NFC", text)


def _read_table(source: Path, images: Images, folder: Path) -> dict[str, str]:
    names = {composed(name): name for name in images}
    labels: dict[str, str] = {}
    missing = []
    for line, path, label in _rows(source):
        spellings = (path, PurePosixPath(path.strip().replace("\\", "/")).as_posix())
        name = next((names[s] for s in map(composed, spellings) if s in names), None)
        if name is None:
            missing.append((line, path))
        elif labels.setdefault(name, label) != label:
            raise InputError(
                f"{source}, line {line}: {path!r} is labelled {label!r} here and "
                f"{labels[name]!r} above. Keep one of the two."
            )
    if missing:
        line, path = missing[0]
        more = f", nor are {len(missing) - 1:,} others" if missing[1:] else ""
        raise InputError(
            f"{source}, line {line}: {path!r} is not an image in {folder}{more}. Remove such rows, "
            f"or write paths relative to that folder, like {next(iter(images))!r}."
        )
    return dict(sorted(labels.items()))


def _rows(source: Path) -> Iterator[tuple[int, str, str]]:
    """The line number, path and label of each row that has a label."""
    try:
        text = source.read_text(encoding="utf-8-sig")
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = [(reader.line_num, row) for row in reader]
            lowered = [[cell.strip().lower() for cell in row] for _, row in rows]
            if header := next((row for row in lowered if {"path", "label"} <= set(row)), None):
                break
        else:
            raise InputError(f"{source} has no header row. Start it with the line path,label.")
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(
            f"{source} is not a UTF-8 CSV file ({first_line(error)}). Save it as 'CSV UTF-8'."
        ) from error
    header_line = rows[lowered.index(header)][0]
    for line, row in rows:
        cells = dict(zip(header, map(unprotect, row), strict=False))
        path, label = cells.get("path", ""), cells.get("label", "").strip()
        # Above the header there may be a title; or rows, if the file was sorted with it.
        if line <= header_line and not path.strip().lower().endswith(EXTENSIONS):
            continue
        if any(row[len(header) :]):
            raise InputError(
                f"{source}, line {line} has more cells than the header. "
                f"Put quotes around a path or label that holds {delimiter!r}."
            )
        if "\n" in path + label:
            raise InputError(
                f"{source}: a quote in the row for {path[:60]!r} swallows the "
                "lines after it. Close the quote, or remove it."
            )
        if label:
            yield line, path, composed(label)
