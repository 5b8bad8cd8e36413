"""The public functions. Each mirrors the command of the same name; docs/api.md lists them.

PyTorch takes seconds to import, so each function checks its options and starts its clock first.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewlabel.budget import Length
from fewlabel.data.scan import require_folder
from fewlabel.errors import InputError, some_of
from fewlabel.files import require_new_file
from fewlabel.request import Request
from fewlabel.results import Embeddings, EvaluateResult, FitResult, Predictions, PretrainResult

if TYPE_CHECKING:
    from fewlabel.bundle import Bundle
    from fewlabel.hardware import Hardware

DEFAULT_START = "facebook/dinov2-small"
DEFAULT_DRAWS = 10
_PROTOCOLS = ("lowshot", "knn")
_DEMO_BUDGET = "90s"


def fit(
    images: str | Path,
    labels: str | Path,
    out: str | Path,
    *,
    test: str | Path | None = None,
    budget: str | float | None = None,
    steps: int | None = None,
    init: str | Path | None = DEFAULT_START,
    method: str | None = None,
    image_size: int | None = None,
    recipe: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
) -> FitResult:
    """Learn from all the images, fit a classifier on the labelled ones, estimate its accuracy."""
    request = Request(
        command="fit",
        images=_path(images),
        labels=_path(labels),
        test=_path(test) if test else None,
        out=_path(out),
        length=Length.of(budget, steps, None),
        init=_start(init),
        method=method,
        recipe=str(recipe) if recipe else None,
        overrides=_overrides(set, image_size),
        seed=seed,
        device=device,
        precision=precision,
    )
    from fewlabel.jobs import fit as job

    return job.fit(request)


def pretrain(
    images: str | Path,
    out: str | Path,
    *,
    labels: str | Path | None = None,
    test: str | Path | None = None,
    budget: str | float | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    init: str | Path | None = DEFAULT_START,
    method: str | None = None,
    image_size: int | None = None,
    recipe: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
) -> PretrainResult:
    """Learn an encoder from the images alone. `labels` and `test` only measure the result."""
    request = Request(
        command="pretrain",
        images=_path(images),
        labels=_path(labels) if labels else None,
        test=_path(test) if test else None,
        out=_path(out),
        length=Length.of(budget, steps, epochs),
        init=_start(init),
        method=method,
        recipe=str(recipe) if recipe else None,
        overrides=_overrides(set, image_size),
        seed=seed,
        device=device,
        precision=precision,
    )
    from fewlabel.jobs import pretrain as job

    return job.pretrain(request)


def demo(
    out: str | Path,
    *,
    budget: str | float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
) -> FitResult:
    """Run `fit` from scratch on handwritten digits with 50 labels. Nothing is downloaded."""
    from fewlabel.data.digits import write_digits

    folder = _path(out)
    images, labels, test = write_digits(folder / "digits")
    return fit(
        images,
        labels,
        folder,
        test=test,
        budget=_DEMO_BUDGET if budget is None and steps is None else budget,
        steps=steps,
        init=None,
        recipe="demo",
        seed=seed,
        device=device,
        precision=precision,
    )


def evaluate(
    model: str | Path,
    train: str | Path,
    test: str | Path,
    *,
    protocol: str = "lowshot",
    shots: int | Sequence[int] | None = None,
    draws: int = DEFAULT_DRAWS,
    image_size: int | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
) -> EvaluateResult:
    """Score a frozen encoder by one of the papers' protocols, on two folders of class folders."""
    if protocol not in _PROTOCOLS:
        raise InputError(f"There is no protocol {protocol!r}. Use one of {some_of(_PROTOCOLS)}.")
    counts = [shots] if isinstance(shots, int) else list(shots or ())
    if counts and protocol != "lowshot":
        raise InputError(f"{protocol} uses all the labels. Drop --shots, or use lowshot.")
    if min([*counts, draws]) < 1:
        raise InputError("--shots and --draws count images and repeats. Give 1 or more.")
    from fewlabel.jobs import apply

    return apply.evaluate(
        model,
        _path(train),
        _path(test),
        protocol=protocol,
        shots=counts or (1, 2, 5),
        draws=draws,
        image_size=image_size,
        seed=seed,
        device=device,
        precision=precision,
    )


def predict(
    run: str | Path,
    images: str | Path,
    out: str | Path | None = None,
    *,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> Predictions:
    """Label every image in a folder, and write a CSV file if `out` is given."""
    if not _path(run).exists():
        raise InputError(f"{run} does not exist. Give the folder that `fit` wrote.")
    require_folder(_path(images))
    _new_file(out, overwrite)
    return load(run, device=device, precision=precision).predict(images, out, overwrite=overwrite)


def embed(
    model: str | Path,
    images: str | Path,
    out: str | Path | None = None,
    *,
    image_size: int | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> Embeddings:
    """Compute every image's features, and write an .npz file if `out` is given."""
    require_folder(_path(images))
    _new_file(out, overwrite)
    loaded = load(model, device=device, precision=precision)
    return loaded.embed(images, out, image_size=image_size, overwrite=overwrite)


def load(model: str | Path, *, device: str = "auto", precision: str = "auto") -> Model:
    """Open a run folder, a hub id, a timm model's name or a weights file."""
    from fewlabel.bundle import load_bundle
    from fewlabel.hardware import select_hardware

    hardware = select_hardware(device, precision)
    return Model(load_bundle(model), hardware)


class Model:
    """What `load` returns: a model that is read once and used many times."""

    def __init__(self, bundle: Bundle, hardware: Hardware) -> None:
        self._bundle, self._hardware = bundle, hardware

    @property
    def classes(self) -> list[str] | None:
        """The class names, or None for an encoder without a classifier."""
        classifier = self._bundle.classifier
        return list(classifier.classes) if classifier else None

    @property
    def image_size(self) -> int:
        return self._bundle.image_size

    def predict(
        self, images: str | Path, out: str | Path | None = None, *, overwrite: bool = False
    ) -> Predictions:
        from fewlabel.jobs import apply

        return apply.predict(self._bundle, _path(images), _new_file(out, overwrite), self._hardware)

    def embed(
        self,
        images: str | Path,
        out: str | Path | None = None,
        *,
        image_size: int | None = None,
        overwrite: bool = False,
    ) -> Embeddings:
        from fewlabel.jobs import apply

        bundle = self._bundle.at_size(image_size)
        return apply.embed(bundle, _path(images), _new_file(out, overwrite), self._hardware)


def _path(path: str | Path) -> Path:
    return Path(path).expanduser()


def _start(init: str | Path | None) -> str | None:
    return None if init is None or str(init).lower() == "none" else str(init)


def _overrides(settings: Mapping[str, Any] | None, image_size: int | None) -> dict[str, Any]:
    return {**(settings or {}), **({} if image_size is None else {"image_size": image_size})}


def _new_file(out: str | Path | None, overwrite: bool) -> Path | None:
    if out is None:
        return None
    require_new_file(_path(out), overwrite=overwrite)
    return _path(out)
