"""A study's results as a table and as plots."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from fewlabel.data.labels.tables import write_table
from fewlabel.results import AblateResult, VariantScore
from fewlabel.runtime.files import atomic

Log = Sequence[Mapping[str, float]]  # one run's metrics, a row for each logged step

_PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False}  # names may hold $ and \
_CURVES = {
    "loss": "loss",
    "knn_accuracy": "k-NN accuracy",
    "neighbour_same_class": "neighbour has the query's class",
}


def write_scores(path: Path, result: AblateResult) -> None:
    rows = []
    for score in result.variants:
        row = asdict(score)
        by_seed = zip(result.seeds, row.pop("accuracies"), strict=True)
        rows.append(row | {f"accuracy_seed_{seed}": accuracy for seed, accuracy in by_seed})
    write_table(path, list(rows[0]), ([_cell(value) for value in row.values()] for row in rows))


@rc_context(_PLAIN_TEXT)
def plot_scores(path: Path, result: AblateResult) -> None:
    scores = result.variants
    figure = Figure(figsize=(8, 1.8 + 0.4 * len(scores)), layout="constrained")
    axes, places = figure.subplots(), range(len(scores))
    axes.errorbar(
        [100 * score.accuracy for score in scores],
        places,
        xerr=[100 * (score.std or 0) for score in scores],
        fmt="o",
        capsize=4,
        label="mean and standard deviation",
    )
    seeds = [(100 * each, place) for place in places for each in scores[place].accuracies]
    axes.plot(*zip(*seeds, strict=True), "|", color="grey", markersize=14, label="one seed")
    axes.set_yticks(places, [_tick_label(score) for score in scores])
    axes.set(xlabel=f"top-1 accuracy (%), {result.measure}", ylim=(len(scores) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    figure.suptitle(result.title)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    _save(figure, path)


@rc_context(_PLAIN_TEXT)
def plot_curves(path: Path, title: str, logs: Mapping[str, Sequence[Log]]) -> None:
    """A panel for each metric that was logged, with a line for each variant and seed."""
    logged = {key for runs in logs.values() for log in runs for row in log for key in row}
    shown = [key for key in _CURVES if key in logged or key == "loss"]
    figure = Figure(figsize=(3 + 4 * len(shown), 4), layout="constrained")
    lines = {}
    for axes, key in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        for colour, (name, runs) in enumerate(logs.items()):
            for log in runs:
                rows = [row for row in log if key in row]
                steps, values = [row["step"] for row in rows], [row[key] for row in rows]
                marker = "." if len(rows) < 20 else ""
                (lines[name],) = axes.plot(steps, values, f"C{colour % 10}{marker}-", linewidth=1)
        axes.set(xlabel="step", ylabel=_CURVES[key])
    figure.suptitle(title)
    figure.legend(lines.values(), lines.keys(), loc="outside right center", frameon=False)
    _save(figure, path)


def _tick_label(score: VariantScore) -> str:
    labels = " (uses labels)" if score.uses_labels else ""
    collapsed = " (collapsed)" if score.collapsed else ""
    return f"{score.variant}{labels}{collapsed}"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 1000 else f"{value:.4f}"
    return "" if value is None else str(value)


def _save(figure: Figure, path: Path) -> None:
    with atomic(path) as scratch:
        figure.savefig(scratch, format="png", dpi=150)
