"""`fit` as a scikit-learn estimator."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from fewlabel.api.functions import COMMANDS
from fewlabel.api.model import Model
from fewlabel.data.frames import images_in, is_frame
from fewlabel.data.images.embeddings import holds_embeddings
from fewlabel.data.images.origins import InMemory
from fewlabel.data.labels.labelled import label_text
from fewlabel.errors import InputError
from fewlabel.models.bundle import load_bundle
from fewlabel.options.values import ClassWeights
from fewlabel.runtime.hardware import select_hardware


class FewLabelClassifier(ClassifierMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """`X` holds paths, images or embeddings. In `y`, -1 or None marks an unlabelled image.

    The parameters are those of `fewlabel.fit`. Without `out`, no run folder is left behind.
    """

    def __init__(
        self,
        *,
        budget: str | float | None = None,
        steps: int | None = None,
        init: str | Path | torch.nn.Module | None = "auto",
        method: str | None = None,
        image_size: int | None = None,
        bands: Sequence[int] | None = None,
        stack: str | None = None,
        augment: str | Sequence[str] | None = None,
        class_weights: ClassWeights = None,
        seed: int = 0,
        device: str = "auto",
        precision: str = "auto",
        out: str | Path | None = None,
    ) -> None:
        self.budget, self.steps, self.init, self.method = budget, steps, init, method
        self.image_size, self.bands, self.augment = image_size, bands, augment
        self.stack, self.class_weights, self.seed = stack, class_weights, seed
        self.device, self.precision, self.out = device, precision, out

    def fit(self, X: Any, y: Any) -> Self:
        options, labels = self.get_params(deep=False), _labels(y)
        if isinstance(self.class_weights, Mapping):
            options["class_weights"] = {label_text(k): w for k, w in self.class_weights.items()}
        with nullcontext(self.out) if self.out else TemporaryDirectory() as folder:
            options |= {"out": folder, "report": bool(self.out)}
            _, self.result_ = COMMANDS["fit"].execute(_images(X), labels, **options)
            self.bundle_ = load_bundle(folder)
        originals = {label_text(label): label for label in labels}
        self.classes_ = np.unique([originals[name] for name in self.result_.classes])
        return self

    def transform(self, X: Any) -> NDArray[np.float32]:
        """The images' features [N, D]."""
        check_is_fitted(self)
        if holds_embeddings(InMemory(X)) and not self.bundle_.encoder.takes_embeddings:
            raise InputError("X is a table of numbers. Reshape it to images, as [N, H, W].")
        embedded = Model(self.bundle_, select_hardware(self.device, self.precision)).embed(
            _images(X)
        )
        if embedded.skipped:
            entry = embedded.skipped[0]
            raise InputError(
                f"Image {entry.path!r} of X cannot be read: {entry.reason}. Remove it."
            )
        return embedded.embeddings

    def predict_proba(self, X: Any) -> NDArray[np.float32]:
        features, classifier = torch.from_numpy(self.transform(X)), self.bundle_.classifier
        assert classifier
        columns = [self._names.index(name) for name in classifier.classes]
        return classifier.probabilities(features).numpy()[:, np.argsort(columns)]

    def predict(self, X: Any) -> NDArray[Any]:
        numbers = self.predict_proba(X).argmax(axis=1)
        return self.classes_[numbers]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on those images that have a label."""
        labels, images = _labels(y), _images(X)
        rows = [row for row, label in enumerate(labels) if label_text(label)]
        if not rows:
            raise InputError("No image to score has a label. Give y at least one.")
        if holds_embeddings(InMemory(images)):
            guesses = self.predict(images)[rows]
        else:
            guesses = self.predict([images[row] for row in rows])
        right = [label_text(g) == label_text(labels[r]) for g, r in zip(guesses, rows, strict=True)]
        weights = None if sample_weight is None else np.asarray(sample_weight)[rows]
        return float(np.average(right, weights=weights))

    @property
    def _names(self) -> list[str]:
        return [label_text(label) for label in self.classes_]


def _images(X: Any) -> Any:
    """Images as a list, since an array of three grey images could be taken for one in colour."""
    if isinstance(X, str | Path):
        raise InputError("X holds one image for each label. Give a list of paths, not a folder.")
    if holds_embeddings(InMemory(X)):
        return X
    if is_frame(X):
        return images_in(X, None)
    if len(getattr(X, "shape", ())) == 2:
        X = np.asarray(X)[:, 0]  # a column of paths
    return list(X)


def _labels(y: Any) -> list[Any]:
    column = np.asarray(y, object)
    if column.shape[1:] == (1,):
        column = column[:, 0]
    # NumPy turns -1 into text when the other labels are.
    return [None if str(label) in ("-1", "<NA>") else label for label in column]
