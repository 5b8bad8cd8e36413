"""A folder of images and a few labels become a classifier, with MSN and NNCLR."""

from typing import TYPE_CHECKING

from fewlabel.api.functions import public as _public
from fewlabel.api.model import Model, load
from fewlabel.errors import FewlabelError, InputError, TrainingError
from fewlabel.options import applying as _applying
from fewlabel.options import comparing as _comparing
from fewlabel.options import labelling as _labelling
from fewlabel.options import learning as _learning
from fewlabel.results import (
    AblateResult,
    AuditResult,
    CacheResult,
    DistillResult,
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
    "AuditResult",
    "CacheResult",
    "DistillResult",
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
    "audit",
    "cache",
    "demo",
    "distill",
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

# In the order of `fewlabel --help`.
demo = _public("demo", _learning.DemoOptions, FitResult)
inspect = _public("inspect", _labelling.InspectOptions, InspectResult)
suggest = _public("suggest", _labelling.SuggestOptions, Suggestions)
label = _public("label", _labelling.LabelOptions, LabelResult, distributed=False)
fit = _public("fit", _learning.FitOptions, FitResult)
report = _public("report", _applying.ReportOptions, ReportResult)
pretrain = _public("pretrain", _learning.PretrainOptions, PretrainResult)
dry_run = _public("dry_run", _learning.DryRunOptions, DryRunResult)
evaluate = _public("evaluate", _comparing.EvaluateOptions, EvaluateResult)
ablate = _public("ablate", _comparing.AblateOptions, AblateResult)
predict = _public("predict", _applying.PredictOptions, Predictions)
audit = _public("audit", _applying.AuditOptions, AuditResult)
embed = _public("embed", _applying.EmbedOptions, Embeddings)
search = _public("search", _applying.SearchOptions, SearchResult)
distill = _public("distill", _learning.DistillOptions, DistillResult)
export = _public("export", _applying.ExportOptions, ExportResult, distributed=False)
cache = _public("cache", _applying.CacheOptions, CacheResult, distributed=False)


def __getattr__(name: str) -> type:
    """The estimator needs scikit-learn and PyTorch, which take seconds to import."""
    if name != "FewLabelClassifier":
        raise AttributeError(f"module 'fewlabel' has no attribute {name!r}")
    from fewlabel.api.estimator import FewLabelClassifier

    return FewLabelClassifier
