"""`demo`: `fit` from scratch on handwritten digits."""

from fewlabel.commands import fit
from fewlabel.data.digits import write_digits
from fewlabel.options.learning import DemoOptions, FitOptions
from fewlabel.options.shared import DeviceOptions
from fewlabel.results import FitResult
from fewlabel.runtime.process_group import on_first

_BUDGET = "90s"

summary = fit.summary


def run(options: DemoOptions) -> FitResult:
    images, labels, test = on_first(write_digits)(options.out / "digits")
    has_length = options.budget is not None or options.steps is not None
    return fit.run(
        FitOptions(
            images,
            labels,
            options.out,
            test=test,
            budget=options.budget if has_length else _BUDGET,
            steps=options.steps,
            init=None,
            recipe="demo",
            seed=options.seed,
            **options.values_of(DeviceOptions),
        )
    )
