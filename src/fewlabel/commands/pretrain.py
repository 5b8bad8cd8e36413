"""`pretrain`: an encoder from unlabelled images."""

from collections.abc import Iterator
from dataclasses import replace

from fewlabel.commands.summaries import USED_LABELS, comparison, skipped_summary
from fewlabel.errors import counted
from fewlabel.options.learning import PretrainOptions
from fewlabel.pipeline.pretrain import pretrain
from fewlabel.pipeline.run import open_run, working_in
from fewlabel.results import PretrainResult
from fewlabel.runtime.progress import say


def run(options: PretrainOptions) -> PretrainResult:
    with working_in(options.out):
        opened = open_run("pretrain", options, options.out)
        if isinstance(result := opened.folder.record.result, PretrainResult):
            say(f"The run in {options.out} is already finished.")
            return replace(result, model=str(options.out))
        say(f"Found {len(opened.inputs.images):,} images.")
        return pretrain(opened, options)


def summary(result: PretrainResult, options: PretrainOptions) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    if result.loss is not None:
        speed = result.images_per_second
        yield (
            f"{counted(result.steps, 'step')} on {result.images_seen:,} images, at "
            f"{speed:{',.0f' if speed >= 10 else '.2g'}} a second. Final loss {result.loss:.3f}."
        )
    if result.uses_labels:
        yield USED_LABELS
    if result.start:
        yield from comparison(result.start, result.learnt, used_labels=result.uses_labels)
    yield from result.notes
    yield f"Model: {result.model}"
