"""Which labels a protocol may use: draws by count or percentage, fixed lists, or all."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from fewlabel.classify.folds import folds
from fewlabel.data.cache.stream import readable
from fewlabel.data.images.bands import Bands
from fewlabel.data.labels.labelled import Labelled
from fewlabel.data.labels.matching import composed
from fewlabel.errors import InputError, first_line
from fewlabel.options.comparing import ProtocolOptions

_LOWSHOT_SHOTS, _LOWSHOT_DRAWS = (1, 2, 5), 10
_VALIDATION_SHARE = 0.2


@dataclass(frozen=True)
class Subsets:
    """The draws behind one reported score."""

    draws: list[Labelled]
    shots: int | None = None
    percent: float | None = None
    files: list[str] = field(default_factory=list)


def choose_subsets(
    train: Labelled, asked: ProtocolOptions, bands: Bands, skipped: dict[str, str]
) -> list[Subsets]:
    lowshot = asked.protocol == "lowshot"
    draws = asked.draws or (_LOWSHOT_DRAWS if lowshot else 1)
    stated = asked.shots or asked.percent or asked.subset
    if not (stated or lowshot):
        return [Subsets([train] * draws)]
    shots = asked.shots if stated else _LOWSHOT_SHOTS
    checked: set[str] = set()
    while True:
        _require_shots(train, max(shots, default=1))
        chosen = [
            Subsets([draw_shots(train, n, seed=asked.seed, draw=d) for d in range(draws)], shots=n)
            for n in shots
        ] + [
            Subsets([_draw_percent(train, p, asked.seed, d) for d in range(draws)], percent=p)
            for p in asked.percent
        ]
        drawn = {name for subsets in chosen for draw in subsets.draws for name in draw.images}
        unchecked = train.only(sorted(drawn - checked)).images
        checked |= readable(unchecked, bands, skipped).keys()
        if drawn <= checked:
            return chosen + _from_lists(train, asked.subset)
        # Draw again without the files that proved unreadable.
        train = train.only(name for name in train.images if name not in skipped)


def draw_shots(train: Labelled, shots: int, *, seed: int, draw: int) -> Labelled:
    """`shots` random images a class. With more shots, a draw only gains images."""
    return _draw(train, lambda count: shots, f"{seed} {draw}")


def hold_out(train: Labelled, *, seed: int) -> tuple[Labelled, Labelled]:
    """A fifth of each class for validation, but no only image and no part of a group."""
    held = _draw(
        train, lambda count: min(count - 1, max(1, round(count * _VALIDATION_SHARE))), f"{seed}"
    )
    if groups := train.related(train.images):
        names, splits = list(train.images), folds(train.of(train.images), groups, seed=seed)
        held = train.only(names[row] for fold in splits[:1] for row in fold.held)
    if not held:
        raise InputError(
            "This protocol chooses a setting on a validation split, which needs two labels in a "
            "class. Use more labels, a single --learning-rate, or --protocol lowshot."
        )
    return train.only(name for name in train.images if name not in held.images), held


def _draw_percent(train: Labelled, percent: float, seed: int, draw: int) -> Labelled:
    return _draw(train, lambda count: max(1, round(count * percent / 100)), f"{seed} {draw}")


def _draw(train: Labelled, wanted: Callable[[int], int], seed: str) -> Labelled:
    by_class: dict[str, list[str]] = {}
    for name, label in train.labels.items():
        by_class.setdefault(label, []).append(name)
    generator = random.Random(seed)
    for names in by_class.values():
        generator.shuffle(names)
    return train.only(name for names in by_class.values() for name in names[: wanted(len(names))])


def _require_shots(train: Labelled, shots: int) -> None:
    counts = train.counts()
    if not counts:
        raise InputError("No image in --train can be read. Save them as 8-bit JPEG, PNG or TIFF.")
    rarest = min(counts, key=counts.__getitem__)
    if counts[rarest] < shots:
        raise InputError(
            f"Each class needs {shots} readable training images, but {rarest!r} has "
            f"{counts[rarest]}. Add images, or use --shots {counts[rarest]}."
        )


def _from_lists(train: Labelled, files: Sequence[Path]) -> list[Subsets]:
    """Lists of the same length are draws of one score."""
    by_length: dict[int, dict[str, Labelled]] = {}
    for file in files:
        listed = _read_list(file, train)
        by_length.setdefault(len(listed), {})[str(file)] = listed
    chosen = []
    for lists in by_length.values():
        counts = {count for listed in lists.values() for count in listed.counts().values()}
        shots = counts.pop() if len(counts) == 1 else None
        chosen.append(Subsets(list(lists.values()), shots=shots, files=list(lists)))
    return chosen


def _read_list(file: Path, train: Labelled) -> Labelled:
    """An image on each line: its file name, or as much of its path as tells it from others."""
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"Cannot read {file} ({first_line(error)}). Give --subset a UTF-8 text file with one "
            "image's name on each line."
        ) from error
    by_file_name: dict[str, list[str]] = {}
    for name in train.images:
        by_file_name.setdefault(composed(name.rpartition("/")[2]), []).append(name)
    names = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        path = PurePosixPath(composed(line.strip().replace("\\", "/")))
        found = [
            name
            for name in by_file_name.get(path.name, [])
            if PurePosixPath(composed(name)).parts[-len(path.parts) :] == path.parts
        ]
        if len(found) != 1:
            problem = f"matches {len(found)} images" if found else "is not an image"
            raise InputError(
                f"{file}, line {number}: {line.strip()!r} {problem} in --train. "
                "Write its path from there, as in class/image.jpg."
            )
        names += found
    return train.only(names)
