"""A folder of images and a few labels become a classifier, with MSN and NNCLR."""

from fewlabel.api import Model, demo, embed, evaluate, fit, load, predict, pretrain
from fewlabel.errors import FewlabelError, InputError, TrainingError
from fewlabel.results import Embeddings, EvaluateResult, FitResult, Predictions, PretrainResult

__version__ = "0.1.0"
__all__ = [
    "Embeddings",
    "EvaluateResult",
    "FewlabelError",
    "FitResult",
    "InputError",
    "Model",
    "Predictions",
    "PretrainResult",
    "TrainingError",
    "demo",
    "embed",
    "evaluate",
    "fit",
    "load",
    "predict",
    "pretrain",
]
