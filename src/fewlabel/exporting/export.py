"""Writing a model in a format. Nothing is left at `out` unless its check passed."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch

from fewlabel.data.images.origins import Images
from fewlabel.errors import InputError
from fewlabel.models.bundle import Bundle
from fewlabel.models.classifier import NoveltyClassifier
from fewlabel.results import Estimate, ExportResult
from fewlabel.runtime.files import atomic, is_among, require_writable, scratch_folder
from fewlabel.runtime.run_files import MODEL_DESCRIPTION, RUN_RECORD
from fewlabel.tasks import task_for

_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")


def require_new_folder(out: Path, model: Path, *, overwrite: bool) -> None:
    if model.is_dir():
        read = [model / name for name in _FILES]
    else:  # a file of weights is read with the config.json beside it
        read = [model, model.parent / "config.json"]
    if model.exists() and any(is_among(out / name, read) for name in _FILES):
        raise InputError(f"--out would replace the model, {model}. Choose another folder.")
    if any((out / name).exists() for name in (RUN_RECORD, MODEL_DESCRIPTION)):
        raise InputError(
            f"{out} holds a fewlabel model, which would be lost. Choose another --out."
        )
    if any((out / name).exists() for name in _FILES) and not overwrite:
        raise InputError(f"{out} already holds a model. Add --overwrite, or choose another --out.")
    require_writable(out / _FILES[0])


def require_exportable(original: Bundle, format: str, image_size: int | None) -> Bundle:
    """What is to be written. Only ONNX holds a joined model; the others get one of its encoders."""
    if original.encoder.takes_embeddings:
        raise InputError(
            "This model was fitted on embeddings, so it has no encoder to export. Fit on images."
        )
    if original.classifier:
        task_for(original.classifier.syntax).require(f"--format {format}")
    bundle = (original if format == "onnx" else original.plain).at_size(image_size)
    _writer(format).require_supported(bundle)
    return bundle


@torch.no_grad()
def export(
    bundle: Bundle,
    format: str,
    out: Path,
    *,
    notes: Iterable[str] = (),  # of where the model came from
    agreement: Estimate | None = None,  # with its teacher, if it has one
    int8_by: Images | None = None,  # real images, to quantise an ONNX file with
) -> ExportResult:
    write, int8 = _writer(format).write, None
    bundle.encoder.cpu().eval()
    if format == "onnx":
        with atomic(out) as scratch:
            gap = write(bundle, scratch)
            if int8_by:
                int8 = import_module("fewlabel.exporting.int8").quantise(bundle, scratch, int8_by)
    else:
        gap = _into_folder(partial(write, bundle), out)
    return ExportResult(
        format,
        str(out),
        bundle.image_size,
        classes=list(bundle.classifier.classes) if bundle.classifier else None,
        difference=gap,
        notes=[*_notes(bundle, format), *notes],
        agreement=agreement.accuracy if agreement else None,
        int8=int8,
    )


def _writer(format: str) -> ModuleType:
    """Imported late, since each format needs libraries of its own."""
    return import_module(f"fewlabel.exporting.to_{format}")


def _into_folder(write: Callable[[Path], float], out: Path) -> float:
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with scratch_folder(out) as folder:
            gap = write(folder)
            for name in _FILES:
                (out / name).unlink(missing_ok=True)
            for file in folder.iterdir():
                file.replace(out / file.name)
    finally:
        if is_new and not any(out.iterdir()):
            out.rmdir()
    return gap


def _notes(bundle: Bundle, format: str) -> Iterator[str]:
    if bundle.bands.wide or not bundle.bands.are_colours:
        yield (
            f"It reads {bundle.bands}. Pick and scale them as its metadata say under `bands`: "
            "the usual transforms for pictures would give wrong answers."
        )
    if bundle.preprocessing.whole:
        yield "It sees the whole image, squeezed into a square: resize each, and do not crop it."
    if not bundle.classifier:
        yield "The model has no classifier, so the export gives embeddings only."
    elif format != "onnx":
        yield "Its linear head's scores are not calibrated. ONNX's are."
    elif isinstance(bundle.classifier, NoveltyClassifier):
        yield "It holds features of the labelled images' patches. Keep it as private as those."
    elif (alarm := bundle.classifier.alarm) and alarm.known is not None and alarm.known.any():
        yield (
            f"Its alarm holds the features of {len(alarm.known):,} of the images that it learnt "
            "from. If those are private, fit again before you share it: new models hold none."
        )
