"""`evaluate`: one protocol on two folders of class folders."""

from collections.abc import Iterator

from fewlabel.commands.summaries import USED_LABELS, interval, recall_summary, skipped_summary
from fewlabel.evaluation.evaluator import Evaluator
from fewlabel.models.bundle import load_bundle
from fewlabel.options.comparing import EvaluateOptions
from fewlabel.options.shared import MemoryOptions
from fewlabel.results import EvaluateResult, wilson
from fewlabel.runtime.files import require_writable
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.run_files import CHECKPOINT


def run(options: EvaluateOptions) -> EvaluateResult:
    hardware = select_hardware(**options.values_of(MemoryOptions))
    if options.checkpoints:
        require_writable(options.checkpoints / CHECKPOINT, option="--checkpoints")
    evaluator = Evaluator(options.train, options.test, options)
    return evaluator.evaluate(load_bundle(options.model), hardware, options.checkpoints)


def summary(result: EvaluateResult, options: EvaluateOptions) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    if result.uses_labels:
        yield USED_LABELS
    yield f"{result.protocol} at {result.image_size} px, on {result.test_images:,} test images:"
    for score in result.results:
        spread = f"standard deviation {100 * score.std:.1f} over {score.draws} draws"
        top1 = f"{score.accuracy:.1%} ({spread})"
        if score.draws == 1:
            top1 = interval(wilson(score.accuracy, result.test_images))
        yield (
            f"  {score.describe_labels()}: {top1}, top-5 {score.top5:.1%}, "
            f"balanced {score.balanced_accuracy:.1%}"
        )
        yield f"    {recall_summary(score.recall)}"
        for name in score.chosen[0] if score.chosen else ():
            values = ", ".join(f"{draw[name]:.3g}" for draw in score.chosen)
            yield f"    {name.replace('_', ' ')} chosen on a validation split: {values}"
