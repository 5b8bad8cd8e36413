"""What --overwrite must never replace: the command's own input, or a part of a model or run."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fewlabel.data.columns import METADATA_FILES
from fewlabel.data.images.kinds import is_archive, is_image, is_only_a_scene, may_be_dicom
from fewlabel.data.images.origins import Images, InMemory, file_of
from fewlabel.errors import InputError
from fewlabel.runtime.files import is_among
from fewlabel.runtime.progress import silence
from fewlabel.runtime.run_files import (
    CHECKPOINT,
    METRICS,
    MODEL_DESCRIPTION,
    MODEL_WEIGHTS,
    RUN_RECORD,
)

_CONFIG = "config.json"
_MODEL_FILES = (
    *(RUN_RECORD, MODEL_DESCRIPTION, MODEL_WEIGHTS, CHECKPOINT, METRICS),
    *(_CONFIG, "preprocessor_config.json", "pytorch_model.bin"),
)


def require_replaceable(out: Path, options: Mapping[str, object]) -> None:
    """Refuse an existing `out` that the other `options` lead the command to read."""
    folder = out.resolve().parent
    is_model = any((folder / name).exists() for name in (RUN_RECORD, MODEL_DESCRIPTION, _CONFIG))
    if is_model and is_among(out, [folder / name for name in _MODEL_FILES]):
        raise InputError(f"--out would replace {out}, a part of a model. Choose another file.")
    for option, given in options.items():
        if isinstance(given, Path | str) and is_among(out, [Path(given).expanduser()]):
            raise InputError(f"--out would replace the {option}, {given}. Choose another file.")
    labels = options.get("labels")
    if isinstance(labels, Path) and is_among(out, [labels / table for table in METADATA_FILES]):
        raise InputError(f"--out would replace the labels, {out}. Choose another file.")
    # A folder yields only files of these types, but a list may name any.
    name = out.resolve().name
    is_scanned = is_image(name) or is_archive(name) or is_only_a_scene(name) or may_be_dicom(name)
    classes = labels if isinstance(labels, Path) and labels.is_dir() else None
    for source in (options.get("images"), options.get("query"), classes):
        if isinstance(source, InMemory) or (is_scanned and isinstance(source, Path)):
            from fewlabel.data.scan import find_images

            found = {}
            with suppress(InputError), silence():  # the command's own scan says it all again
                found = find_images(source)
            require_not_among(out, found)


def require_not_among(out: Path, images: Images) -> None:
    if is_among(out, filter(None, set(map(file_of, images.values())))):
        raise InputError(f"--out would replace {out}, one of the images. Choose another file.")
