"""Which files count as images, and how large they may be."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from fewlabel.errors import InputError, some_of
from fewlabel.runtime.progress import say

Stack = Literal["first", "max", "mean"]  # what is read of an image that has several slices
StackRule = Stack | Literal["auto"]  # which goes by what the file says that its slices are

_DICOM_EXTENSIONS = (".dcm", ".dicom", ".ima")
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".tif", ".tiff", ".webp", ".avif", ".bmp", ".gif"),
    *(".pgm", ".ppm", ".heic", ".heif", ".npy", *_DICOM_EXTENSIONS),
)
_SLIDE_EXTENSIONS = (".svs", ".ndpi", ".scn", ".mrxs", ".bif", ".vms", ".vmu", ".svslide")
ARCHIVE_EXTENSIONS = (".tar", ".tar.gz", ".tgz", ".parquet")
_UNSUPPORTED = (
    *(".nii", ".nii.gz", ".nrrd", ".mha", ".mrc", ".fits"),
    *(".czi", ".nd2", ".lif", ".lsm", ".j2k", ".jxl", ".exr", ".psd", ".svg", ".tga"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".pbm", ".pnm", ".pcx"),
)
# Thumbnails, deleted files and snapshots, as operating systems and network drives keep them.
_SYSTEM_FOLDERS = {
    *("__macosx", "__pycache__", "$recycle.bin", "system volume information", "lost+found"),
    *("@eadir", "#recycle", "#snapshot", "@sharesnap", "@tmp", "@recycle", "@recently-snapshot"),
    *("@__thumb", "@transcode", "~snapshot", "network trash folder", "temporary items"),
}

MOST_PIXELS = 300_000_000
MOST_SIDE = 1_000_000  # decoding and resizing take memory for each row and column, however thin
MOST_BANDS = 1024
MOST_FILE_BYTES = 2 << 30  # of one image's values, and of one file in an archive
CUT_IT = "cut it into tiles, which --tile does for a TIFF file of any size"


@dataclass(frozen=True)
class Reading:
    """How a file becomes one image. The default gives its first slice, as it is stored."""

    stack: StackRule = "first"
    calibrated: bool = False  # whether the bands' names, scale, units and padding are applied


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def is_slide(name: str) -> bool:
    return name.lower().endswith(_SLIDE_EXTENSIONS)


def is_only_a_scene(name: str) -> bool:
    """Whether such a file is read only in windows."""
    return is_slide(name) or name.lower().endswith(".jp2")


def may_be_dicom(name: str) -> bool:
    """Scanners name their files IM0001 or 1.2.840.17, with no extension."""
    ending = PurePosixPath(name).suffix.lower()
    return ending in ("", *_DICOM_EXTENSIONS) or ending[1:].isdecimal()


def is_dicom_start(start: bytes) -> bool:
    """Whether a file's first 132 bytes have the standard's mark, or an old file's first tag."""
    return start[128:132] == b"DICM" or (start[:2] == b"\x08\0" and start[3:4] == b"\0")


def is_dicom_file(name: str, file: Path) -> bool:
    """Only a file that may be one is opened. A DICOMDIR is a disc's index."""
    if not may_be_dicom(name) or PurePosixPath(name).name.upper() == "DICOMDIR":
        return False
    with suppress(OSError):
        if file.is_file():  # opening a pipe would wait for ever
            with file.open("rb") as start:
                return is_dicom_start(start.read(132))
    return False


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_EXTENSIONS)


def is_npz(path: Path) -> bool:
    """Whether this is a file of the kind that `embed` writes."""
    return path.suffix.lower() == ".npz" and path.is_file()


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


def mention_unsupported(names: Iterable[str]) -> None:
    """Say which of these files are images of a type that cannot be read, if any."""
    if unsupported := sorted(name for name in names if name.lower().endswith(_UNSUPPORTED)):
        say(
            f"Leaving out {some_of(unsupported, limit=3)}: images of such a type cannot be read. "
            "Convert them to PNG or TIFF."
        )


def require_images(source: object) -> None:
    if not isinstance(source, Path) or source.is_dir():
        return
    if not source.exists():
        raise InputError(f"{source} does not exist. Give the folder that holds the images.")
    if not source.is_file():
        raise InputError(f"{source} is a pipe, socket or device. Give a folder or a file.")
    is_known = is_image(source.name) or is_only_a_scene(source.name) or is_archive(source.name)
    if not (is_known or is_npz(source) or is_dicom_file(source.name, source)):
        raise InputError(
            f"{source} is not a folder, an image, or a .tar or .parquet file. "
            "Give the folder that holds the images."
        )


def require_within_limits(height: int, width: int, bands: int, value_bytes: int) -> None:
    """Called with what a header claims, before any memory is taken for it."""
    if bands > MOST_BANDS:
        raise ValueError(f"it has {bands:,} bands, and the limit is {MOST_BANDS:,}: save fewer")
    if height * width > MOST_PIXELS or height * width * bands * value_bytes > MOST_FILE_BYTES:
        raise ValueError(
            f"it is {width:,} by {height:,} pixels, and the limit is {MOST_PIXELS // 10**6} "
            f"megapixels and {MOST_FILE_BYTES >> 30} GiB decoded: {CUT_IT}"
        )
    if max(height, width) > MOST_SIDE:
        raise ValueError(
            f"it is {width:,} by {height:,} pixels, and the limit for a side is {MOST_SIDE:,}: "
            f"{CUT_IT}"
        )
    if not height * width * bands:
        raise ValueError("it has no pixels")
