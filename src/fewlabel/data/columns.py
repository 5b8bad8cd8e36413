"""Which columns of a label file to read."""

import re
from dataclasses import dataclass

from fewlabel.data.label_syntax import ONE_CLASS, LabelSyntax

METADATA_FILES = ("metadata.csv", "metadata.jsonl")  # label a folder; Hugging Face's names
# In order of preference, as `plain` spells them.
PATH_NAMES = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "fname", "file", "imagefile"),
    *("imagefilename", "imagename", "image", "img", "photo"),
)
VAGUE_NAMES = ("imageid", "id", "name", "")  # may hold a row's number; pandas leaves that blank
LABEL_NAMES = ("label", "labels", "classname", "class", "category", "target")
# Of a column with each file's folder. Timelapse calls it RelativePath.
FOLDER_NAMES = ("relativepath", "directory", "dir", "dirname", "folder", "foldername", "subfolder")
PREVIOUS_LABEL = "previous_label"  # where `label` notes a class that was merged or removed
UNSURE_FOLDER = "_unsure"  # where --sort-into puts the images that it gave no class
UNFAMILIAR_FOLDER = "_unfamiliar"  # and those that rang the alarm
SORTED_MANIFEST = ".fewlabel-sorted"  # the file in which it lists its links
# How a row's image was picked, in the column `chosen`. Anything else there means unknown.
SUGGESTED, RANDOM, AUDIT = WAYS_CHOSEN = ("suggested", "random", "audit")
CONFIRMED_TOGETHER = "like "  # starts the group of images that got one answer on the page


@dataclass(frozen=True)
class Columns:
    """The label file's own names for its columns. None looks for the usual ones."""

    path: str | None = None
    label: str | None = None
    syntax: LabelSyntax = ONE_CLASS  # of the labels


USUAL_COLUMNS = Columns()


def plain(name: str) -> str:
    """A column's name without its case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_-]", "", name).casefold()
