"""`label`: the labelling page."""

from collections.abc import Iterator

from fewlabel.commands.summaries import interval, skipped_summary
from fewlabel.labelling.server import listen, serve
from fewlabel.labelling.session import open_session
from fewlabel.models.bundle import columns_for
from fewlabel.options.labelling import LabelOptions
from fewlabel.options.learning import FitOptions
from fewlabel.results import FitResult, LabelResult
from fewlabel.tasks import task_for


def run(options: LabelOptions) -> LabelResult:
    with listen(options.port) as listener, open_session(options) as session:
        serve(session, listener, _fit, browser=options.browser)
    return session.result()


def _fit(options: FitOptions) -> FitResult:
    from fewlabel.commands import fit  # the first image need not wait for the report's imports

    return fit.run(options)


def summary(result: LabelResult, options: LabelOptions) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    yield f"{options.answers} has {result.labelled:,} labels, {result.added:,} new."
    if result.estimate:
        task = task_for(columns_for(options.model, options.columns).syntax)
        yield f"Estimated {task.wording.score}: {interval(result.estimate)}"
    yield result.advice
    if result.next_command:
        yield f"Next: {result.next_command}"
