"""The class that a label stands for, after a labelling tool, pandas or a spreadsheet wrote it."""

import re
import unicodedata
from collections.abc import Collection

from fewlabel.data.columns import UNFAMILIAR_FOLDER, UNSURE_FOLDER, plain

# A blank, as pandas, spreadsheets, databases and CVAT write it. NA and None may be classes.
MISSING = ("nan", "NaN", "<NA>", "NaT", "N/A", "n/a", "NULL", "null", "\\N", "__undefined__")
REGION, IGNORED = "Region*", "Ignore*"  # QuPath's classes for an outline, and for what to leave out
_UNLABELLED_NAMES = ("unlabelled", "unlabeled", "unclassified")
# Colour codes, control characters (also as Excel escapes them), soft hyphens and zero-width marks.
_UNSEEN = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|_x00[01][0-9A-F]_|[\x00-\x08\x0e-\x1f\x7f-\x9f\xad]"
    r"|[\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
)
_JOINERS = re.compile(r"[\u200c\u200d\ufe0f]")  # unseen too, but some scripts need them
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))(?:\.0)?")


def composed(text: str) -> str:
    """One spelling for accented letters: macOS stores names with the accents separate."""
    return unicodedata.normalize("NFC", text)


def visible(label: str) -> str:
    """The label as a reader sees it."""
    return composed(_UNSEEN.sub("", label))


def spelling(label: str) -> str:
    """What two classes must not share, since a reader could not tell them apart."""
    return "".join(_JOINERS.sub("", label).split()).casefold()


def means_unlabelled(name: str) -> bool:
    """Whether a label, folder or column of this name stands for the images that have no class."""
    no_classes = (UNSURE_FOLDER, UNFAMILIAR_FOLDER, REGION, IGNORED)
    return name in no_classes or plain(name) in _UNLABELLED_NAMES


def is_blank(cell: str) -> bool:
    """Whether a cell that holds no class, and so can have no use for NA or None, is empty."""
    return cell.strip() in ("", "NA", "None", *MISSING)


def means_yes(cell: str) -> bool:
    return not is_blank(cell) and cell.strip().lower() not in ("no", "false", "0")


def restored(labels: Collection[str]) -> dict[str, str]:
    """What each of a column's labels was before a tool changed it, if one did. A blank is none.

    Whole numbers lose their .0 only if the column has nothing else, or has them both ways.
    """
    changes = {label: "" for label in labels if label in MISSING or means_unlabelled(label)}
    numbers = {label: match[1] for label in labels if (match := _WHOLE_NUMBER.fullmatch(label))}
    only_numbers = len(numbers) + len(changes) == len(labels)
    changes |= {label: n for label, n in numbers.items() if only_numbers or n in numbers}
    # scikit-learn's -1 is a class only on a scale that goes lower, or as the opposite of 1.
    others = {numbers.get(label, label) for label in labels if changes.get(label) != ""} - {"-1"}
    if others not in ({"1"}, {"+1"}) and not any(re.match(r"-\d", other) for other in others):
        changes |= {label: "" for label, number in numbers.items() if number == "-1"}
    first_spelling: dict[str, str] = {}
    for label in labels:
        if label.lower() in ("true", "false"):
            changes[label] = first_spelling.setdefault(label.lower(), label)
    return {label: original for label, original in changes.items() if label != original}


def as_known(label: str, classes: Collection[str]) -> str:
    """The class among these that is the same whole number as `label`, or else `label` itself."""
    if label in classes or not (match := _WHOLE_NUMBER.fullmatch(label)):
        return label
    return next((each for each in (match[1], f"{match[1]}.0") if each in classes), label)
