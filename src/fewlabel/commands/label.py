"""`label`: the labelling page."""

from collections.abc import Iterator

from fewlabel.commands.summaries import interval, skipped_summary
from fewlabel.labelling.server import listen, serve
from fewlabel.labelling.session import open_session
from fewlabel.options.labelling import LabelOptions
from fewlabel.results import LabelResult


def run(options: LabelOptions) -> LabelResult:
    with listen(options.port) as listener, open_session(options) as session:
        serve(session, listener, browser=options.browser)
    return session.result()


def summary(result: LabelResult, options: LabelOptions) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    yield f"{options.labels} has {sum(result.counts.values()):,} labels, {result.added:,} new."
    if result.estimate:
        yield f"Estimated accuracy: {interval(result.estimate)}"
    yield result.advice
    if result.next_command:
        yield f"Next: {result.next_command}"
