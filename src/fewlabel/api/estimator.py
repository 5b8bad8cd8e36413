"""`fit` as a scikit-learn estimator."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from fewlabel.api.functions import COMMANDS
from fewlabel.api.model import Model
from fewlabel.data.embeddings import holds_embeddings, read_embeddings
from fewlabel.data.frames import images_in, is_frame
from fewlabel.data.images.origins import InMemory
from fewlabel.data.labels.labelled import label_text
from fewlabel.data.labels.values import restored, visible
from fewlabel.errors import InputError
from fewlabel.models.bundle import load_bundle
from fewlabel.options.values import ClassWeights
from fewlabel.runtime.hardware import select_hardware


class FewLabelClassifier(ClassifierMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """`X` holds paths, images or embeddings. In `y`, -1 or None marks an unlabelled image.

    If `y` has only -1 and 1, they are the two classes. The parameters are those of
    `fewlabel.fit`. Without `out`, no run folder is left behind.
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
        images, labels = self._images(X, reset=True), _labels(y)
        if any(isinstance(label, float | np.floating) and label % 1 > 0 for label in labels):
            raise InputError("y holds continuous values. Give each image a class.")
        texts = [*map(_text, labels)]
        changes = restored({*texts} - {""})
        names = [changes.get(text, text) for text in texts]
        if len({*names} - {""}) == 1:
            raise InputError(
                "y has only one class. Label two, or find anomalies with fewlabel.fit."
            )
        options = self.get_params(deep=False)
        if isinstance(self.class_weights, Mapping):
            options["class_weights"] = {_text(k): w for k, w in self.class_weights.items()}
        with nullcontext(self.out) if self.out else TemporaryDirectory() as folder:
            options |= {"out": folder, "report": bool(self.out)}
            _, self.result_ = COMMANDS["fit"].execute(images, names, **options)
            self.bundle_ = load_bundle(folder)
        originals = dict(zip(names, labels, strict=True))
        self._names = sorted(self.result_.classes, key=originals.__getitem__)
        self.classes_ = np.array([originals[name] for name in self._names])
        return self

    def transform(self, X: Any) -> NDArray[np.float32]:
        """The images' features [N, D]."""
        check_is_fitted(self)
        model = Model(self.bundle_, select_hardware(self.device, self.precision))
        embedded = model.embed(self._images(X, reset=False))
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
        check_is_fitted(self)
        images, texts = self._images(X, reset=False), [*map(_text, _labels(y))]
        changes = restored({*texts, *self._names} - {""})
        texts = [text if text in self._names else changes.get(text, text) for text in texts]
        if not (rows := [row for row, text in enumerate(texts) if text]):
            raise InputError("No image to score has a label. Give y at least one.")
        if isinstance(images, list):
            chances = self.predict_proba([images[row] for row in rows])
        else:
            chances = self.predict_proba(X)[rows]
        right = np.array(self._names)[chances.argmax(axis=1)] == np.array(texts)[rows]
        weights = None if sample_weight is None else np.asarray(sample_weight)[rows]
        return float(np.average(right, weights=weights))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _images(self, X: Any, *, reset: bool) -> Any:
        """Embeddings, checked as scikit-learn checks its tables; or else a list of images.

        An array of three grey images could be taken for one in colour, and a list cannot.
        """
        if isinstance(X, str | Path):
            raise InputError(
                "X holds one image for each label. Give a list of paths, not a folder."
            )
        if reset:
            for name in ("n_features_in_", "feature_names_in_"):
                self.__dict__.pop(name, None)
        if hasattr(X, "__array__") and not hasattr(X, "shape"):
            X = np.asarray(X)
        is_table = holds_embeddings(InMemory(X))
        is_matrix = _is_matrix(X) and not (is_table and is_frame(X))
        if (is_table or is_matrix) and not reset and not self.bundle_.encoder.takes_embeddings:
            raise InputError("X is a table of numbers. Reshape it to images, as [N, H, W].")
        if is_matrix:
            checks = {"accept_sparse": "csr", "ensure_min_features": 2 if reset else 1}
            return validate_data(self, X, reset=reset, **checks)
        if is_table:
            if reset:
                self._note_features(X)
            return X
        if is_frame(X):
            return images_in(X, None)
        return list(np.asarray(X)[:, 0] if len(getattr(X, "shape", ())) == 2 else X)

    def _note_features(self, table: Any) -> None:
        """For a frame, list or mapping of embeddings, of which not every column need be one."""
        first = next(iter(read_embeddings(InMemory(table), None).values()))
        self.n_features_in_ = len(first.image())
        if first.columns and all(name in table.columns for name in first.columns):
            self.feature_names_in_ = np.array(first.columns, dtype=object)


def _is_matrix(X: Any) -> bool:
    """Whether this is a plain table of numbers, or is meant as one."""
    if is_frame(X):
        return all(str(kind).lower().startswith(("int", "uint", "float")) for kind in X.dtypes)
    if isinstance(X, np.ndarray) and X.ndim < 3:
        return X.dtype.kind in "biufc" or (X.ndim == 2 and holds_embeddings(InMemory(X)))
    return bool(issparse(X))


def _labels(y: Any) -> list[Any]:
    if y is None:
        raise InputError("The classifier requires y to be passed, but the target y is None.")
    column = np.asarray(y).astype(object) if hasattr(y, "__array__") else np.array(y, object)
    return list(column_or_1d(column, warn=True) if column.shape[1:] == (1,) else column)


def _text(label: Any) -> str:
    """A label's text, in which -1 is kept, since only the other labels show what it means."""
    return visible(label_text(label)) or ("-1" if str(label) in ("-1", "-1.0") else "")
