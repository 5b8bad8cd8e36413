"""Labels: from a table, from class folders, from archives, or from the caller."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from fewlabel.data.columns import CONFIRMED_TOGETHER, METADATA_FILES, USUAL_COLUMNS, Columns
from fewlabel.data.images.archives import Packed, labels_of
from fewlabel.data.images.fingerprints import fingerprint
from fewlabel.data.images.kinds import is_archive, is_image, is_only_a_scene
from fewlabel.data.images.origins import Collection, Images, InMemory, Origin, are_embeddings
from fewlabel.data.label_syntax import ONE_CLASS, LabelSyntax
from fewlabel.data.labels.folders import Split, classes_by_folder
from fewlabel.data.labels.in_memory import label_text as label_text
from fewlabel.data.labels.in_memory import rows_in_memory
from fewlabel.data.labels.kin import related_pairs
from fewlabel.data.labels.matching import (
    Matcher,
    scene_groups,
    tidy,
    window_advice,
    with_scenes_spread,
)
from fewlabel.data.labels.shapes import geojson_files, rows_from_shapes
from fewlabel.data.labels.sheets import NoHeader, Row, read_rows, row_unit, without_predictions
from fewlabel.data.labels.values import MISSING, as_known, restored, visible
from fewlabel.data.labels.values import spelling as spelling
from fewlabel.data.scan import in_sample_order, scan
from fewlabel.data.scenes.grid import tiling_of
from fewlabel.data.scenes.tiling import Tiling
from fewlabel.errors import InputError, some_of
from fewlabel.runtime.progress import say


@dataclass(frozen=True)
class Labelled:
    images: dict[str, Origin]
    labels: dict[str, str]  # by the same names
    groups: dict[str, str] = field(default_factory=dict)  # of those images that have one
    chosen: dict[str, str] = field(default_factory=dict)  # how, where the label file says
    copies: dict[str, str] = field(default_factory=dict)  # the image that each is a copy of
    syntax: LabelSyntax = ONE_CLASS
    # The images whose label is not to be doubted again. The model is the same either way.
    checked: frozenset[str] = field(default=frozenset(), compare=False)

    def __len__(self) -> int:
        return len(self.images)

    def only(self, names: Iterable[str]) -> "Labelled":
        images = {name: self.images[name] for name in names}
        groups = {name: self.groups[name] for name in images if name in self.groups}
        chosen = {name: self.chosen[name] for name in images if name in self.chosen}
        labels = {name: self.labels[name] for name in images}
        return replace(self, images=images, labels=labels, groups=groups, chosen=chosen)

    def first(self, count: int) -> "Labelled":
        return self.only(islice(self.images, count))

    def under(self, prefix: str) -> "Labelled":
        """The same images, with `prefix` at the start of their names."""
        return Labelled(
            {prefix + name: path for name, path in self.images.items()},
            {prefix + name: label for name, label in self.labels.items()},
            {prefix + name: group for name, group in self.groups.items()},
            {prefix + name: how for name, how in self.chosen.items()},
            syntax=self.syntax,
        )

    def named_as(self, other: "Labelled") -> "Labelled":
        """With the other's spelling of classes that are numbers: 1 for 1.0, or the reverse."""
        known, labels = other.counts(), {}
        for name, own in zip(self.labels, self.classes_of(self.labels), strict=True):
            labels[name] = self.syntax.label_of(as_known(each, known) for each in own)
        return replace(self, labels=labels)

    def interleaved(self) -> "Labelled":
        """Reordered so that the classes take turns, and any first part holds them evenly."""
        seen: Counter[str] = Counter()
        turn = {}
        for name in in_sample_order(self.images, seed=0):
            turn[name] = seen[self.labels[name]]
            seen[self.labels[name]] += 1
        return self.only(sorted(turn, key=turn.__getitem__))

    def of(self, names: Iterable[str]) -> list[str]:
        return [self.labels[name] for name in names]

    @cached_property
    def kin(self) -> list[tuple[str, str]]:
        """Pairs of windows that touch, and of one patient's images."""
        return related_pairs(self.images, self.groups)

    def was_confirmed_together(self, name: str) -> bool:
        """Whether its group says only that the model picked it, and not what it was taken of."""
        return self.groups.get(name, "").startswith(CONFIRMED_TOGETHER)

    @property
    def is_grouped(self) -> bool:
        return bool(self.kin) or not all(map(self.was_confirmed_together, self.groups))

    def classes_of(self, names: Iterable[str]) -> list[tuple[str, ...]]:
        return [self.syntax.classes_in(self.labels[name]) for name in names]

    def related(self, names: Iterable[str]) -> list[str] | None:
        """What each image shares with those that a split must not part it from, if any do."""
        if not self.is_grouped and not self.copies:
            return None

        def group(name: str) -> str:
            is_alone = name not in self.groups or self.was_confirmed_together(name)
            return f"\0{name}" if is_alone else self.groups[name]

        own = [*map(group, names)]
        if not (pairs := [*self.copies.items(), *self.kin]):
            return own
        from scipy.cluster.hierarchy import DisjointSet

        joined = DisjointSet([*own, *(group(name) for pair in pairs for name in pair)])
        for one, other in pairs:
            joined.merge(group(one), group(other))
        return [joined[each] for each in own]

    def how_chosen(self, names: Iterable[str]) -> list[str]:
        """For each image, one of `WAYS_CHOSEN`, `CONFIRMED_TOGETHER`, or a blank if unknown."""
        return [
            CONFIRMED_TOGETHER if self.was_confirmed_together(name) else self.chosen.get(name, "")
            for name in names
        ]

    def counts(self) -> dict[str, int]:
        """How many images have each class."""
        return dict(sorted(Counter(chain(*self.classes_of(self.labels))).items()))

    @property
    def is_varied(self) -> bool:
        """Whether two of the labels differ, so that there is something to learn."""
        return len(set(self.labels.values())) > 1

    def numbers(self) -> dict[str, int]:
        """Each image's label, as its place among the sorted labels."""
        index = {label: number for number, label in enumerate(sorted({*self.labels.values()}))}
        return {name: index[label] for name, label in self.labels.items()}

    def fingerprint(self) -> str:
        content = json.dumps([fingerprint(self.images), self.labels, self.groups, self.chosen])
        return hashlib.sha256(content.encode()).hexdigest()[:16]


def read_class_folders(
    source: Path,
    columns: Columns = USUAL_COLUMNS,
    *,
    split: Split | None = None,
    tiling: Tiling | None = None,
) -> Labelled:
    """Images that bring their labels: in a metadata file, in their shards, or as class folders.

    A data set that is divided into train, val and test is refused, unless `split` says which.
    """
    return _own_labels(source, scan(source, tiling=tiling), columns, split)


def _own_labels(source: Path, images: Images, columns: Columns, split: Split | None) -> Labelled:
    syntax = columns.syntax
    # Beside class folders, columns of 0 and 1 are more likely notes on the images than classes.
    is_flat = len({name.rpartition("/")[0] for name in images}) == 1
    for table in filter(Path.is_file, (source / name for name in METADATA_FILES)):
        try:
            rows = read_rows(table, columns, one_hot=is_flat or not syntax.is_exclusive)
            return match_rows(without_predictions(rows, table), images, source, table, syntax)
        except NoHeader:  # it holds captions, say
            if columns != USUAL_COLUMNS:
                raise
    for table in (each for name in METADATA_FILES for each in sorted(source.glob(f"*/{name}"))):
        with suppress(NoHeader):
            if read_rows(table, columns, one_hot=False):
                raise InputError(
                    f"{table} has labels, so its folder is no class. Give that file or its folder."
                )
    packed = {name: origin for name, origin in images.items() if isinstance(origin, Packed)}
    if labels := labels_of(packed, columns.label):
        named = ((n, own) for n, cell in labels.items() for own in _names(cell, n, syntax))
        rows = _restored([Row(0, name, own) for name, own in named], source, syntax)
        return _labelled(images, [(row.path, row) for row in rows], source, syntax)
    if not syntax.is_exclusive:
        raise InputError(
            f"{source} is a folder, and class folders do not say which other classes an image "
            "has. For several classes an image, give a CSV file with rows such as a.jpg,road;trees"
        )
    # In a folder of shards, the classes are the top folders inside them.
    inner = {
        name: name.partition(f"{origin.archive.name}/")[2] or name
        for name, origin in packed.items()
    } or {name: name for name in images}
    classes = classes_by_folder(inner, source, split)
    found = [(name, Row(0, name, visible(own).strip())) for name, own in classes.items()]
    return _labelled(images, found, source, syntax)


def read_labels(
    source: Path | InMemory, images: Images, folder: Collection, columns: Columns = USUAL_COLUMNS
) -> Labelled:
    """Read `source`, for the `images` found in `folder`. Images there keep their names."""
    if isinstance(source, InMemory):
        rows = without_predictions(rows_in_memory(source, images, folder, columns), source)
        return match_rows(rows, images, folder, source, columns.syntax)
    if not source.exists():
        raise InputError(
            f"{source} does not exist. Give --labels a CSV file with the columns path,label, "
            "or a folder of class folders."
        )
    if geojson_files(source, images) or not (source.is_dir() or is_archive(source.name)):
        return _from_table(source, images, folder, columns)
    own_images = images if source == folder else scan(source, tiling=tiling_of(images))
    found = _own_labels(source, own_images, columns, "train")
    found = replace(found, groups=scene_groups(found.images) | found.groups)
    if are_embeddings(images):  # they are known by name alone
        cells = enumerate(found.labels.items(), 1)
        rows = [
            Row(n, name, own) for n, (name, c) in cells for own in _names(c, name, found.syntax)
        ]
        return match_rows(rows, images, folder, source, columns.syntax)
    outside = f"({source.resolve().name})"  # the same however the folder's path was spelt
    known = {path: name for name, path in images.items()}
    paths, labels, groups = {}, dict[str, str](), {}
    for inner, path in found.images.items():
        name = known.get(path, f"{outside}/{inner}")
        if labels.setdefault(name, found.labels[inner]) != found.labels[inner]:
            raise InputError(f"{name!r} is in two class folders of {source}. Remove one link.")
        paths[name] = path
        if inner in found.groups:
            groups[name] = found.groups[inner]
    return Labelled(paths, labels, groups, syntax=found.syntax)


def read_test(
    source: Path, images: Images, folder: Collection, columns: Columns = USUAL_COLUMNS
) -> Labelled:
    """Images that bring their labels; or a label file for some of `images`, such as an audit's."""
    is_table = source.exists() and not source.is_dir() and not is_archive(source.name)
    if is_table or geojson_files(source, images):
        return _from_table(source, images, folder, columns)
    found = read_class_folders(source, columns, split="test", tiling=tiling_of(images))
    return replace(found, groups=scene_groups(found.images) | found.groups)


def require_two_classes(labelled: Labelled, source: object) -> None:
    if not labelled.is_varied:
        labels = set(labelled.labels.values())
        found = f"only one class, {some_of(labels)}" if labels else "no labels"
        raise InputError(
            f"Among its readable images, {source} has {found}. "
            "Label images of at least two classes."
        )


def unknown_class_notes(test: Labelled, train: Labelled, source: Path) -> list[str]:
    """Notes on classes that only one of the two sets has; an error if they share none."""
    if not test.counts().keys() & train.counts().keys():
        raise InputError(
            f"The class folders of {source} ({some_of(test.counts())}) match none of the labels "
            f"({some_of(train.counts())}). Rename them, or give --test another folder."
        )
    unknown = sorted(test.counts().keys() - train.counts().keys())
    notes = [f"Test classes with no label count as errors: {some_of(unknown)}."] if unknown else []
    return notes + untested_class_notes(test, train)


def untested_class_notes(test: Labelled, train: Labelled) -> list[str]:
    """A note on labelled classes that have no test images, if there are any."""
    if untested := sorted(train.counts().keys() - test.counts().keys()):
        return [f"There are no test images of {some_of(untested)}, so no test score covers them."]
    return []


def _from_table(source: Path, images: Images, folder: Collection, columns: Columns) -> Labelled:
    files = geojson_files(source, images)
    if files and (folders := [each for each in source.glob("[!.]*") if each.is_dir()]):
        shapes = some_of(each.name for each in files)
        if sum(map(_holds_images, folders)) > 1:
            raise InputError(
                f"The labels in {source} could be its folders, or the shapes in {shapes}. "
                "Move the shapes into a folder of their own, and give the one that you mean."
            )
        say(f"The labels are the shapes in {shapes}, and not the folders of {source}.")
    rows = rows_from_shapes(files, images, columns) if files else read_rows(source, columns)
    return match_rows(without_predictions(rows, source), images, folder, source, columns.syntax)


def _holds_images(folder: Path) -> bool:
    return any(is_image(file.name) or is_only_a_scene(file.name) for file in folder.rglob("*"))


def _names(label: str, image: str, syntax: LabelSyntax) -> list[str]:
    """What a label names that comes from no table, and so is never a list's text."""
    return [label] if syntax.is_exclusive else syntax.names_in(label, repr(image))


def _restored(rows: Sequence[Row], source: object, syntax: LabelSyntax) -> list[Row]:
    """The rows that have a class, with what other tools did to their labels undone."""
    seen = {cell: visible(cell).strip() for cell in dict.fromkeys(row.label for row in rows)}
    changes = restored(dict.fromkeys(filter(None, seen.values())))
    joined = set(syntax.joined({changes.get(label, label) for label in seen.values()}))
    for row in rows:
        label = seen[row.label]
        if (label in changes or label in joined) and label in tidy(row.path).split("/")[:-1]:
            if changes.get(label) or label in MISSING:  # a folder is named so, so it is meant
                changes.pop(label, None)
        elif label in joined:
            raise InputError(
                f"{source}, {row_unit(source)} {row.line}: {label!r} could be one class or "
                f"several. {syntax.how_to_join} If it is one, join its words with a hyphen."
            )
    meant = {cell: changes.get(label, label) for cell, label in seen.items()}
    if meant := {cell: new for cell, new in meant.items() if new != cell}:
        shown = [f"{old!r} as {repr(new) if new else 'no label'}" for old, new in meant.items()]
        say(f"{source}: reading {', '.join(shown[:3])}{', and so on' if shown[3:] else ''}.")
        rows = [replace(row, label=meant.get(row.label, row.label)) for row in rows]
    return [row for row in rows if row.label]


def match_rows(
    rows: Sequence[Row],
    images: Images,
    folder: Collection,
    source: Path | InMemory,
    syntax: LabelSyntax,
) -> Labelled:
    """The images that these rows label, whether a person or a model gave them."""
    table = source if isinstance(source, Path) else None
    rows, unit = _restored(rows, source, syntax), row_unit(source)
    root, beside = folder if isinstance(folder, Path) else None, table.parent if table else Path()
    rows = with_scenes_spread(rows, images, folder=root, beside=beside)
    matcher = Matcher(images, [row.path for row in rows], folder=root, beside=beside)
    is_metadata = table and table.name in METADATA_FILES
    found: dict[str, Row] = {}
    given, missing = [], list[str]()
    for row in rows:
        names = (is_metadata and matcher.beside(row.path)) or matcher.find(row.path)
        place = f"{source}, {unit} {row.line}: {row.path!r}"
        if len(names) > 1:
            raise InputError(f"{place} could be {some_of(names)}. Write its whole path.")
        if not names and (advice := window_advice(row.path, images)):
            raise InputError(f"{place} is not an image in {folder}. {advice}")
        if not names:
            missing += [place] if place not in missing[-1:] else []
            continue
        earlier = found.setdefault(names[0], row)
        if row.label != earlier.label and (conflict := syntax.conflict(row.label, earlier.label)):
            raise InputError(
                f"{place} is labelled {row.label!r} here and {earlier.label!r} above, in {unit} "
                f"{earlier.line}. {conflict}"
            )
        given.append((names[0], row))
    if missing:
        more = f", nor are {len(missing) - 1:,} others" if missing[1:] else ""
        raise InputError(
            f"{missing[0]} is not an image in {folder}{more}. Remove such rows, "
            f"or write paths relative to that folder, like {next(iter(images))!r}."
        )
    return _labelled(images, given, source, syntax)


def _labelled(
    images: Images, found: Sequence[tuple[str, Row]], source: object, syntax: LabelSyntax
) -> Labelled:
    """`found` has the images' names, each with one of its rows."""

    def place(row: Row) -> str:
        return f"{row_unit(source)} {row.line}" if row.line else repr(row.path)

    rows, spellings = defaultdict[str, list[Row]](list), dict[str, Row]()
    for name, row in found:
        rows[name].append(row)
        if (other := spellings.setdefault(spelling(row.label), row)).label != row.label:
            raise InputError(
                f"{source}, {place(row)}: the class {row.label!r} differs from {other.label!r} "
                f"({place(other)}) only in case or spaces. Spell them alike or, if they are two "
                "classes, rename one."
            )
    names = sorted(rows)
    return Labelled(
        {name: images[name] for name in names},
        {name: syntax.label_of(row.label for row in rows[name]) for name in names},
        {name: rows[name][0].group for name in names if rows[name][0].group},
        {name: rows[name][0].chosen for name in names if rows[name][0].chosen},
        syntax=syntax,
        checked=frozenset(name for name in names if rows[name][0].is_checked),
    )
