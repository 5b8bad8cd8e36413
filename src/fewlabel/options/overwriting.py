"""What --overwrite must never replace: the command's own input, or a part of a model or run."""

from collections.abc import Mapping
from pathlib import Path

from fewlabel.data.images.kinds import is_archive, is_image
from fewlabel.data.images.origins import Images, InMemory, file_of
from fewlabel.data.labels.columns import METADATA_FILES
from fewlabel.errors import InputError
from fewlabel.runtime.progress import silence
from fewlabel.runtime.run_files import METRICS, MODEL_DESCRIPTION, RUN_RECORD

_DESCRIPTIONS = (RUN_RECORD, MODEL_DESCRIPTION, METRICS, "config.json", "preprocessor_config.json")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".pth.tar", ".ckpt")


def require_replaceable(out: Path, options: Mapping[str, object]) -> None:
    """Refuse an existing `out` that the other `options` lead the command to read."""
    name = out.name.lower()
    if name in _DESCRIPTIONS or name.endswith(_WEIGHTS):
        raise InputError(f"--out would replace {out}, a part of a model. Choose another file.")
    for option, given in options.items():
        if isinstance(given, Path | str) and _is_among(out, [Path(given).expanduser()]):
            raise InputError(f"--out would replace the {option}, {given}. Choose another file.")
    labels = options.get("labels")
    if isinstance(labels, Path) and _is_among(out, [labels / table for table in METADATA_FILES]):
        raise InputError(f"--out would replace the labels, {out}. Choose another file.")
    if is_image(out.resolve().name) or is_archive(out.resolve().name):
        from fewlabel.data.images.scan import find_images

        folder = labels if isinstance(labels, Path) and labels.is_dir() else None
        for source in (options.get("images"), options.get("query"), folder):
            if isinstance(source, Path | InMemory):
                with silence():  # the command's own scan says it all again
                    require_not_among(out, find_images(source))


def require_not_among(out: Path, images: Images) -> None:
    if out.exists() and _is_among(out, [*filter(None, {*map(file_of, images.values())})]):
        raise InputError(f"--out would replace {out}, one of the images. Choose another file.")


def _is_among(out: Path, files: list[Path]) -> bool:
    """By identity, so that links and another case of the name are no way round."""
    return any(file.exists() and file.samefile(out) for file in files)
