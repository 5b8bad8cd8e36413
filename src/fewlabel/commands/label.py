"""`label`: the labelling page."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from fewlabel.commands.summaries import skipped_summary
from fewlabel.labelling.server import listen, serve
from fewlabel.labelling.session import open_session
from fewlabel.options.labelling import LabelOptions
from fewlabel.results import LabelResult
from fewlabel.runtime.run_files import RUN_RECORD


def run(options: LabelOptions) -> LabelResult:
    with listen(options.port) as listener, open_session(options) as session:
        serve(session, listener, browser=options.browser)
    return session.result()


def summary(result: LabelResult, options: LabelOptions) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    yield f"{options.labels} has {sum(result.counts.values()):,} labels, {result.added:,} new."
    if options.random:
        yield "Give it to `fit` as --test."
    elif len(result.counts) > 1:
        fit = ["fewlabel", "fit", str(options.images), "--labels", str(options.labels)]
        fit += ["--bands", *map(str, options.bands)] if options.bands else []
        fit += ["--path-column", options.path_column] if options.path_column else []
        fit += ["--label-column", options.label_column] if options.label_column else []
        if Path(options.model, RUN_RECORD).exists():
            fit += ["--init", options.model, "--steps", "0"]
        yield f"Next: {shlex.join(fit)} --out NEW_RUN"
