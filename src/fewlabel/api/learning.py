"""The functions that learn from images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fewlabel.api.arguments import (
    ImagesArgument,
    LabelsArgument,
    as_conduct,
    as_images,
    as_list,
    as_overrides,
    as_path,
    as_presets,
    as_start,
)
from fewlabel.api.command import command
from fewlabel.data.labels.columns import Columns
from fewlabel.request import ClassWeights, Request
from fewlabel.results import DryRunResult, FitResult, PretrainResult
from fewlabel.runtime.budget import Length

_DEMO_BUDGET = "90s"


@command
def fit(
    images: ImagesArgument,
    labels: LabelsArgument,
    out: str | Path,
    *,
    test: str | Path | None = None,
    bands: Sequence[int] | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    budget: str | float | None = None,
    steps: int | None = None,
    init: str | Path | None = "auto",
    method: str | None = None,
    image_size: int | None = None,
    recipe: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    augment: str | Sequence[str] | None = None,
    class_weights: ClassWeights = None,
    report: bool = True,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    micro_batch: int | None = None,
    checkpoint_activations: bool = False,
    save_every: str | float | None = None,
    logger: str | Sequence[str] | None = None,
    finish_collapsed: bool = False,
) -> FitResult:
    """Learn from all the images, fit a classifier on the labelled ones, estimate its accuracy."""
    conduct = as_conduct(
        device, precision, micro_batch, checkpoint_activations, save_every, logger, finish_collapsed
    )
    request = Request(
        command="fit",
        images=as_images(images),
        labels=as_images(labels),
        test=as_path(test) if test else None,
        out=as_path(out),
        length=Length.of(budget, steps, None),
        init=as_start(init),
        method=method,
        recipe=str(recipe) if recipe else None,
        overrides=as_overrides(set, image_size),
        seed=seed,
        conduct=conduct,
        presets=as_presets(augment),
        bands=as_list(bands),
        columns=Columns(path_column, label_column),
        class_weights=class_weights,
        report=report,
    )
    from fewlabel.jobs import fit as job

    return job.fit(request)


@command
def pretrain(
    images: ImagesArgument,
    out: str | Path,
    *,
    labels: LabelsArgument = None,
    test: str | Path | None = None,
    bands: Sequence[int] | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    budget: str | float | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    init: str | Path | None = "auto",
    method: str | None = None,
    image_size: int | None = None,
    recipe: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    augment: str | Sequence[str] | None = None,
    eval_every: int | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    micro_batch: int | None = None,
    checkpoint_activations: bool = False,
    save_every: str | float | None = None,
    logger: str | Sequence[str] | None = None,
    finish_collapsed: bool = False,
) -> PretrainResult:
    """Learn an encoder from the images alone. `labels` and `test` only measure the result."""
    conduct = as_conduct(
        device, precision, micro_batch, checkpoint_activations, save_every, logger, finish_collapsed
    )
    request = Request(
        command="pretrain",
        images=as_images(images),
        labels=None if labels is None else as_images(labels),
        test=as_path(test) if test else None,
        out=as_path(out),
        length=Length.of(budget, steps, epochs),
        init=as_start(init),
        method=method,
        recipe=str(recipe) if recipe else None,
        overrides=as_overrides(set, image_size),
        seed=seed,
        conduct=conduct,
        presets=as_presets(augment),
        bands=as_list(bands),
        columns=Columns(path_column, label_column),
        eval_every=eval_every,
    )
    from fewlabel.jobs import pretrain as job

    return job.pretrain(request)


@command
def dry_run(
    images: ImagesArgument,
    *,
    labels: LabelsArgument = None,
    test: str | Path | None = None,
    bands: Sequence[int] | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    budget: str | float | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    init: str | Path | None = "auto",
    method: str | None = None,
    image_size: int | None = None,
    recipe: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    augment: str | Sequence[str] | None = None,
    eval_every: int | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    micro_batch: int | None = None,
    checkpoint_activations: bool = False,
    save_every: str | float | None = None,
    logger: str | Sequence[str] | None = None,
    finish_collapsed: bool = False,
) -> DryRunResult:
    """Resolve and check what `pretrain` would do, and estimate its cost. Nothing is written."""
    conduct = as_conduct(
        device, precision, micro_batch, checkpoint_activations, save_every, logger, finish_collapsed
    )
    request = Request(
        command="pretrain",
        images=as_images(images),
        labels=None if labels is None else as_images(labels),
        test=as_path(test) if test else None,
        out=None,
        length=Length.of(budget, steps, epochs),
        init=as_start(init),
        method=method,
        recipe=str(recipe) if recipe else None,
        overrides=as_overrides(set, image_size),
        seed=seed,
        conduct=conduct,
        presets=as_presets(augment),
        bands=as_list(bands),
        columns=Columns(path_column, label_column),
        eval_every=eval_every,
    )
    from fewlabel.jobs import dry_run as job

    return job.dry_run(request)


@command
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

    folder = as_path(out)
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
