"""A folder of images and a few labels become a classifier, with MSN and NNCLR."""

from typing import TYPE_CHECKING

from fewlabel.api.applying import Model, embed, load, predict
from fewlabel.api.caching import cache
from fewlabel.api.comparing import ablate, evaluate
from fewlabel.api.exporting import export, report
from fewlabel.api.inspecting import inspect
from fewlabel.api.labelling import label
from fewlabel.api.learning import demo, dry_run, fit, pretrain
from fewlabel.api.searching import search
from fewlabel.api.suggesting import suggest
from fewlabel.errors import FewlabelError, InputError, TrainingError
from fewlabel.results import (
    AblateResult,
    CacheResult,
    DryRunResult,
    Embeddings,
    EvaluateResult,
    ExportResult,
    FitResult,
    InspectResult,
    LabelResult,
    Predictions,
    PretrainResult,
    ReportResult,
    SearchResult,
    Suggestions,
)

if TYPE_CHECKING:
    from fewlabel.api.estimator import FewLabelClassifier

__version__ = "0.1.0"
__all__ = [
    "AblateResult",
    "CacheResult",
    "DryRunResult",
    "Embeddings",
    "EvaluateResult",
    "ExportResult",
    "FewLabelClassifier",
    "FewlabelError",
    "FitResult",
    "InputError",
    "InspectResult",
    "LabelResult",
    "Model",
    "Predictions",
    "PretrainResult",
    "ReportResult",
    "SearchResult",
    "Suggestions",
    "TrainingError",
    "ablate",
    "cache",
    "demo",
    "dry_run",
    "embed",
    "evaluate",
    "export",
    "fit",
    "inspect",
    "label",
    "load",
    "predict",
    "pretrain",
    "report",
    "search",
    "suggest",
]


def __getattr__(name: str) -> type:
    """The estimator needs scikit-learn and PyTorch, which take seconds to import."""
    if name != "FewLabelClassifier":
        raise AttributeError(f"module 'fewlabel' has no attribute {name!r}")
    from fewlabel.api.estimator import FewLabelClassifier

    return FewLabelClassifier
