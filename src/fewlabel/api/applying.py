"""The functions that put a finished model to work."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fewlabel.api.arguments import ImagesArgument, as_images, as_list, as_new_file, as_path, as_run
from fewlabel.api.command import command
from fewlabel.data.images.kinds import require_images
from fewlabel.results import Embeddings, Predictions

if TYPE_CHECKING:
    from fewlabel.models.bundle import Bundle
    from fewlabel.runtime.hardware import Hardware


@command
def predict(
    run: str | Path,
    images: ImagesArgument,
    out: str | Path | None = None,
    *,
    min_confidence: float = 0.0,
    sort_into: str | Path | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> Predictions:
    """Label every image in a folder. `out` gets a CSV file, and `sort_into` folders of links."""
    folder = as_run(run)
    require_images(as_images(images))
    as_new_file(out, overwrite)
    return load(folder, device=device, precision=precision).predict(
        images, out, min_confidence=min_confidence, sort_into=sort_into, overwrite=overwrite
    )


@command
def embed(
    model: str | Path,
    images: ImagesArgument,
    out: str | Path | None = None,
    *,
    image_size: int | None = None,
    bands: Sequence[int] | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> Embeddings:
    """Compute every image's features, and write an .npz file if `out` is given."""
    require_images(as_images(images))
    as_new_file(out, overwrite)
    loaded = load(model, device=device, precision=precision)
    return loaded.embed(images, out, image_size=image_size, bands=bands, overwrite=overwrite)


def load(model: str | Path, *, device: str = "auto", precision: str = "auto") -> Model:
    """Open a run folder, a hub id, a timm model's name or a weights file."""
    from fewlabel.models.bundle import load_bundle
    from fewlabel.runtime.hardware import select_hardware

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
        self,
        images: ImagesArgument,
        out: str | Path | None = None,
        *,
        min_confidence: float = 0.0,
        sort_into: str | Path | None = None,
        overwrite: bool = False,
    ) -> Predictions:
        from fewlabel.jobs import apply

        return apply.predict(
            self._bundle,
            as_images(images),
            as_new_file(out, overwrite),
            self._hardware,
            min_confidence,
            folder=as_path(sort_into) if sort_into else None,
            overwrite=overwrite,
        )

    def embed(
        self,
        images: ImagesArgument,
        out: str | Path | None = None,
        *,
        image_size: int | None = None,
        bands: Sequence[int] | None = None,
        overwrite: bool = False,
    ) -> Embeddings:
        from fewlabel.jobs import apply

        return apply.embed(
            self._bundle,
            as_images(images),
            as_new_file(out, overwrite),
            self._hardware,
            image_size=image_size,
            bands=as_list(bands),
        )
