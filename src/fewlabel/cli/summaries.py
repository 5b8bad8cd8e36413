"""Results in plain words."""

import json
from collections.abc import Iterator, Mapping, Sequence

from fewlabel.results import (
    AblateResult,
    CurvePoint,
    DryRunResult,
    Estimate,
    EvaluateResult,
    FitResult,
    PretrainResult,
    Scores,
    Skipped,
    more_labels_pay,
    wilson,
)
from fewlabel.runtime.progress import duration
from fewlabel.runtime.run_files import LEARNT_MODEL

_MOST_SKIPPED = _MOST_CLASSES = 10
_USED_LABELS = "This encoder trained on labels: it is an upper bound, not a method."


def fit_summary(result: FitResult) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    classes = ", ".join(f"{name} ({count:,})" for name, count in result.counts.items())
    yield f"{result.images:,} images, {result.labelled:,} labelled. Classes: {classes}"
    yield from _comparison(result.start, result.learnt)
    if result.learnt is None and result.unlabelled_used:
        yield "The encoder is the frozen start."
    elif result.learnt is None:
        yield "Nothing was learnt from the unlabelled images: the model is the frozen start."
    elif result.kept == "start":
        yield (
            "Learning from the unlabelled images did not clearly help, so the model is the "
            "starting encoder.\nThat is judged on all pairs of labelled images, which is steadier "
            f"than the estimates.\nThe learnt encoder is in {result.model}/{LEARNT_MODEL}."
        )
    elif result.estimate is None:
        yield "The model is the learnt encoder; the labels are too few to check that it is better."
    else:
        yield "The model is the learnt encoder, which separates your classes better than the start."
    if result.unlabelled_used:
        yield f"Its classifier also learnt from {result.unlabelled_used:,} unlabelled images."
    if result.estimated_recall and not result.recall:
        yield f"From the labels, {_recall(result.estimated_recall)}"
    yield from _curve(result.learning_curve)
    if result.estimate and not result.test:
        yield (
            "The estimate is for images like the labelled ones. Those from `label` or `suggest` "
            "are no random sample:\nlabel some with their --random, and give those as --test."
        )
    yield from result.notes
    yield f"Model: {result.model}"
    if result.report:
        yield f"Report: {result.report}"


def _curve(points: Sequence[CurvePoint]) -> Iterator[str]:
    if len(points) > 1:
        shown = ", ".join(f"{point.accuracy:.0%} from {point.labels:,}" for point in points)
        rising = more_labels_pay(points)
        verdict = "more should still pay" if rising else "more of the same may gain little"
        yield f"By the number of labels: {shown}; {verdict}."


def pretrain_summary(result: PretrainResult) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    if result.loss is not None:
        speed = result.images_per_second
        yield (
            f"{result.steps:,} step{'s' * (result.steps > 1)} on {result.images_seen:,} images, at "
            f"{speed:{',.0f' if speed >= 10 else '.2g'}} a second. Final loss {result.loss:.3f}."
        )
    if result.uses_labels:
        yield _USED_LABELS
    if result.start:
        yield from _comparison(result.start, result.learnt, used_labels=result.uses_labels)
    yield from result.notes
    yield f"Model: {result.model}"


def dry_run_summary(result: DryRunResult) -> Iterator[str]:
    recipe = dict(result.recipe)
    unsourced = recipe.pop("unsourced")
    for key, value in recipe.items():
        guessed = key in unsourced or key.partition(".")[0] in unsourced
        setting = f"# {key} is not set" if value is None else f"{key} = {json.dumps(value)}"
        yield setting + guessed * "  # unsourced: our choice, not a published value"
    yield ""
    yield f"Start: {result.init or 'random weights'}"
    yield (
        f"Parameters: {result.encoder_parameters:,} in the encoder; "
        f"{result.trained_parameters:,} trained, heads included"
    )
    yield f"Compute: {result.flops_per_image / 1e9:,.2f} GFLOP an image, forward and back"
    yield (
        f"Memory: about {result.memory_bytes / 1e9:,.1f} GB of tensors, of which "
        f"{result.memory_bytes_per_image / 1e6:,.1f} MB for each image in the encoder"
    )
    if result.micro_batch:
        yield f"Each batch is taken in turns of --micro-batch {result.micro_batch}"
    source = "timed steps" if result.timed else "its matrix-multiply rate"
    yield (
        f"Time: about {duration(result.seconds)} for {result.steps:,} steps over "
        f"{result.images:,} images on {result.hardware}, judging by {source}"
    )


def evaluate_summary(result: EvaluateResult) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    if result.uses_labels:
        yield _USED_LABELS
    yield f"{result.protocol} at {result.image_size} px, on {result.test_images:,} test images:"
    for score in result.results:
        spread = f"standard deviation {100 * score.std:.1f} over {score.draws} draws"
        top1 = f"{score.accuracy:.1%} ({spread})"
        if score.draws == 1:
            top1 = _interval(wilson(score.accuracy, result.test_images))
        yield (
            f"  {score.describe_labels()}: {top1}, top-5 {score.top5:.1%}, "
            f"balanced {score.balanced_accuracy:.1%}"
        )
        yield f"    {_recall(score.recall)}"
        for name in score.chosen[0] if score.chosen else ():
            values = ", ".join(f"{draw[name]:.3g}" for draw in score.chosen)
            yield f"    {name.replace('_', ' ')} chosen on a validation split: {values}"


def ablate_summary(result: AblateResult) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    yield f"{result.title}. Top-1 by {result.measure}, seeds {', '.join(map(str, result.seeds))}:"
    width = max(len(score.variant) for score in result.variants)
    for score in result.variants:
        spread = "" if score.std is None else f" (standard deviation {100 * score.std:.1f})"
        mark = score.uses_labels * ", trained with labels"
        mark += bool(score.collapsed) * f", collapsed with {score.collapsed} of the seeds"
        yield f"  {score.variant:{width}}  {score.accuracy:.1%}{spread}{mark}"
    if result.finding:
        yield f"Published finding: {result.finding}"
    yield f"Table: {result.table}"
    yield f"Plot: {result.plot}"


def skipped_summary(skipped: Sequence[Skipped]) -> Iterator[str]:
    if skipped:
        yield f"Skipped {len(skipped):,} unreadable image{'s' * (len(skipped) > 1)}:"
    for entry in skipped[:_MOST_SKIPPED]:
        yield f"  {entry.path}: {entry.reason}"
    if len(skipped) > _MOST_SKIPPED:
        yield f"  and {len(skipped) - _MOST_SKIPPED:,} more, which --json lists"


def _comparison(
    start: Scores, learnt: Scores | None, *, used_labels: bool = False
) -> Iterator[str]:
    for name, scores in (("After learning", learnt), ("Starting encoder", start)):
        if scores is None:
            continue
        yield f"{name}, at {scores.image_size} px:"
        if scores.estimate:
            yield f"  estimated from the labels: {_interval(scores.estimate)}"
        elif used_labels and scores is learnt:
            yield "  no estimate is possible from labels that were trained on"
        else:
            yield "  no estimate is possible with one label, or one group, a class"
        if test := scores.test:
            measured = _interval(wilson(test.accuracy, test.count))
            yield (
                f"  measured on {test.count:,} test images: {measured}, "
                f"balanced {test.balanced_accuracy:.1%}"
            )
        if scores.recall:
            yield f"  {_recall(scores.recall)}"


def _recall(recall: Mapping[str, float]) -> str:
    worst = sorted(recall, key=recall.__getitem__)[:_MOST_CLASSES]
    shown = ", ".join(f"{name} {recall[name]:.0%}" for name in worst)
    return f"{'lowest ' * (len(recall) > len(worst))}recall: {shown}"


def _interval(estimate: Estimate) -> str:
    return f"{estimate.accuracy:.1%} (95% interval {estimate.low:.1%} to {estimate.high:.1%})"
