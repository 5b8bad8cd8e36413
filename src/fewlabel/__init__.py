"""A folder of images and a few labels become a classifier, with MSN and NNCLR."""

from fewlabel.api.applying import Model, embed, load, predict
from fewlabel.api.caching import cache
from fewlabel.api.comparing import ablate, evaluate
from fewlabel.api.inspecting import inspect
from fewlabel.api.learning import demo, dry_run, fit, pretrain
from fewlabel.api.suggesting import suggest
from fewlabel.errors import FewlabelError, InputError, TrainingError
from fewlabel.results import (
    AblateResult,
    CacheResult,
    DryRunResult,
    Embeddings,
    EvaluateResult,
    FitResult,
    InspectResult,
    Predictions,
    PretrainResult,
    Suggestions,
)

__version__ = "0.1.0"
__all__ = [
    "AblateResult",
    "CacheResult",
    "DryRunResult",
    "Embeddings",
    "EvaluateResult",
    "FewlabelError",
    "FitResult",
    "InputError",
    "InspectResult",
    "Model",
    "Predictions",
    "PretrainResult",
    "Suggestions",
    "TrainingError",
    "ablate",
    "cache",
    "demo",
    "dry_run",
    "embed",
    "evaluate",
    "fit",
    "inspect",
    "load",
    "predict",
    "pretrain",
    "suggest",
]
