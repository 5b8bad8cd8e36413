"""`ablate`: train and score every variant of a study."""

from collections.abc import Iterator

from fewlabel.commands.summaries import skipped_summary
from fewlabel.evaluation.ablation import run_study
from fewlabel.evaluation.study import read_study
from fewlabel.options.comparing import AblateOptions
from fewlabel.pipeline.run import working_in
from fewlabel.results import AblateResult


def run(options: AblateOptions) -> AblateResult:
    given = {
        "seeds": options.seeds or None,
        "epochs": options.epochs,
        "steps": options.steps,
        "init": options.init,
        "recipe": options.recipe,
    }
    changes = {key: value for key, value in given.items() if value is not None}
    study = read_study(options.study, {**(options.set or {}), **changes})
    with working_in(options.out):
        return run_study(study, options)


def summary(result: AblateResult, options: AblateOptions) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    yield f"{result.title}. Top-1 by {result.measure}, seeds {', '.join(map(str, result.seeds))}:"
    width = max(len(score.variant) for score in result.variants)
    for score in result.variants:
        spread = "" if score.std is None else f" (standard deviation {100 * score.std:.1f})"
        mark = ", trained with labels" if score.uses_labels else ""
        if score.collapsed:
            mark += f", collapsed with {score.collapsed} of the seeds"
        yield f"  {score.variant:{width}}  {score.accuracy:.1%}{spread}{mark}"
    if result.finding:
        yield f"Published finding: {result.finding}"
    yield f"Table: {result.table}"
    yield f"Plot: {result.plot}"
