"""The functions that score encoders and compare ways of training them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fewlabel.api.arguments import as_list, as_path
from fewlabel.api.command import command
from fewlabel.request import Conduct, Evaluation
from fewlabel.results import AblateResult, EvaluateResult


@command
def evaluate(
    model: str | Path,
    train: str | Path,
    test: str | Path,
    *,
    protocol: str = "lowshot",
    shots: int | Sequence[int] | None = None,
    percent: float | Sequence[float] | None = None,
    subset: str | Path | Sequence[str | Path] | None = None,
    draws: int | None = None,
    epochs: int | None = None,
    passes: int | None = None,
    learning_rate: float | Sequence[float] | None = None,
    image_size: int | None = None,
    bands: Sequence[int] | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    micro_batch: int | None = None,
    checkpoint_activations: bool = False,
) -> EvaluateResult:
    """Score an encoder by one of the papers' protocols, on two folders of class folders."""
    files: list[str | Path] = as_list(subset)
    asked = Evaluation(
        protocol=protocol,
        shots=as_list(shots),
        percent=as_list(percent),
        subsets=[as_path(file) for file in files],
        draws=draws,
        epochs=epochs,
        passes=passes,
        learning_rates=as_list(learning_rate),
        image_size=image_size,
        bands=as_list(bands),
        seed=seed,
    )
    conduct = Conduct(
        device=device,
        precision=precision,
        micro_batch=micro_batch,
        checkpoint_activations=checkpoint_activations,
    )
    from fewlabel.jobs.evaluate import Evaluator
    from fewlabel.jobs.run import hardware_asked_for
    from fewlabel.models.bundle import load_bundle

    hardware = hardware_asked_for(conduct)
    return Evaluator(as_path(train), as_path(test), asked).evaluate(load_bundle(model), hardware)


@command
def ablate(
    study: str | Path,
    train: str | Path,
    test: str | Path,
    out: str | Path,
    *,
    seeds: int | Sequence[int] | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    init: str | Path | None = None,
    recipe: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    device: str = "auto",
    precision: str = "auto",
    micro_batch: int | None = None,
    checkpoint_activations: bool = False,
) -> AblateResult:
    """Train and score each variant of a study with each seed. The options replace the study's."""
    from fewlabel.evaluation.study import read_study
    from fewlabel.jobs import ablate as job

    options = {
        "seeds": as_list(seeds) or None,
        "epochs": epochs,
        "steps": steps,
        "init": init and str(init),
        "recipe": recipe and str(recipe),
    }
    changes = {**(set or {}), **{key: value for key, value in options.items() if value is not None}}
    return job.ablate(
        read_study(str(study), changes),
        as_path(train),
        as_path(test),
        as_path(out),
        Conduct(
            device=device,
            precision=precision,
            micro_batch=micro_batch,
            checkpoint_activations=checkpoint_activations,
        ),
    )
