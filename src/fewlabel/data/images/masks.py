"""Segmentation masks, which data sets keep among their images."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from fewlabel.errors import counted
from fewlabel.runtime.progress import say

_WORDS = r"(?:masks?|gt|ground[ _-]?truths?|seg|segmentations?|labels?|annotations?)"
# As in anomalib's mask/, MVTec's ground_truth/ and VOC's SegmentationClass/.
_FOLDER = re.compile(rf"(?:^|/)(?:[^/]*[ _-])?{_WORDS}(?:class|object)?/", re.IGNORECASE)
_ENDING = re.compile(rf"[ _.-]{_WORDS}(?:_\d+)?$", re.IGNORECASE)  # as in 1_mask.png
_SAMPLE = 8  # files that are opened, of those that one name marks
_MOST_LEVELS = 32


def without_masks(files: Mapping[str, Path]) -> dict[str, Path]:
    """The files, less those that both their name and their pixels show to be masks of others.

    The name alone will not do: `mask` is a class, beside `no_mask`.
    """
    stems = {posixpath.splitext(name)[0] for name in files}
    suspects = defaultdict[str, list[str]](list)  # by the part of the name that marks them
    for name in files:
        stem = posixpath.splitext(name)[0]
        if folder := _FOLDER.search(name):
            suspects[name[: folder.end()]].append(name)
        elif (ending := _ENDING.search(stem)) and stem[: ending.start()] in stems:
            suspects[ending[0]].append(name)
    masks = {name for names in suspects.values() if _are_masks(names, files) for name in names}
    # Among drawings, which all look like masks, nothing tells one from an image.
    if not masks or _are_masks([name for name in files if name not in masks], files):
        return dict(files)
    say(f"Leaving out {counted(len(masks), 'segmentation mask')}, such as {min(masks)!r}.")
    return {name: file for name, file in files.items() if name not in masks}


def _are_masks(names: list[str], files: Mapping[str, Path]) -> bool:
    sample = names[:: max(1, len(names) // _SAMPLE)]
    return all(_looks_like_a_mask(files[name]) for name in sample)


def _looks_like_a_mask(file: Path) -> bool:
    """Whether it has a few grey levels, from about 0; or black and white that JPEG has blurred."""
    if not file.is_file():
        return False
    try:
        with Image.open(file) as picture:
            grey = np.asarray(picture if len(picture.getbands()) == 1 else picture.convert("L"))
    except Exception:  # decoding will say what is wrong with it
        return False
    levels = np.unique(grey)
    if len(levels) <= _MOST_LEVELS:
        return bool(levels[0] <= 1 or levels[-1] == 255)
    return bool(levels[-1] == 255 and np.mean((grey < 16) | (grey > 239)) > 0.95)
