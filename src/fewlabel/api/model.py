"""A model that is read once and used many times."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from fewlabel.api.functions import taking
from fewlabel.api.modules import as_folders
from fewlabel.errors import InputError
from fewlabel.options.applying import ModelEmbedOptions, ModelPredictOptions
from fewlabel.results import Embeddings, Predictions
from fewlabel.runtime.system import collector_paused

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import nn

    from fewlabel.models.bundle import Bundle
    from fewlabel.runtime.hardware import Hardware


@collector_paused()
def load(model: str | Path | nn.Module, *, device: str = "auto", precision: str = "auto") -> Model:
    """Open a run folder, a hub id, a timm model's name, a weights file or a module."""
    from fewlabel.models.bundle import load_bundle
    from fewlabel.runtime.hardware import select_hardware

    hardware = select_hardware(device, precision)
    with as_folders(model) as name:
        return Model(load_bundle(name), hardware)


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
    def thresholds(self) -> dict[str, float] | None:
        """The least probability at which each class is given, for a multi-label model."""
        classifier = self._bundle.classifier
        return classifier.thresholds_by_class() if classifier else None

    @property
    def image_size(self) -> int:
        return self._bundle.image_size

    @taking(ModelPredictOptions)
    def predict(self, options: ModelPredictOptions) -> Predictions:
        """Label images, as `fewlabel.predict` does."""
        from fewlabel.commands.predict import predict

        return predict(self._bundle, self._hardware, options)

    def predict_proba(self, images: object) -> NDArray[np.float32]:
        """Each image's probabilities [N, classes], in the order of `predict`'s `paths`."""
        import numpy as np

        found = self.predict(images, probabilities=True)
        if found.skipped:  # leaving its row out would shift all the later ones
            entry = found.skipped[0]
            raise InputError(
                f"{entry.path!r} cannot be read: {entry.reason}. Remove it, or use "
                "predict(probabilities=True), which skips such images."
            )
        return np.column_stack([*found.probabilities.values()]).astype(np.float32)

    @taking(ModelEmbedOptions)
    def embed(self, options: ModelEmbedOptions) -> Embeddings:
        """Compute images' features, as `fewlabel.embed` does."""
        from fewlabel.commands.embed import embed

        return embed(self._bundle, self._hardware, options)
