"""`pretrain --dry-run`: what a run would be and cost, without writing anything."""

from functools import cache

from fewlabel.budget import Length
from fewlabel.jobs.learning import make_planner, time_step
from fewlabel.jobs.run import Run
from fewlabel.methods.base import Setup
from fewlabel.recipes.cost import Cost, count_cost
from fewlabel.recipes.plan import Plan
from fewlabel.request import Request
from fewlabel.results import DryRunResult

_EFFICIENCY = 0.6  # the share of the matrix-multiply rate that training reaches on a CPU
# A step that is expected to stay within both is timed for real.
_TRIAL_SECONDS, _TRIAL_BYTES = 3.0, 2e9


def cost_of(run: Run, size: int, batch_size: int) -> Cost:
    setup = Setup(size, batch_size, len(run.inputs.images), run.recipe.augment)
    return count_cost(run.recipe, run.spec_at(size), setup, bfloat16=run.hardware.bfloat16)


def counted_plan(run: Run) -> Plan:
    """The sizes that a run with a count of steps has. They need no timing."""
    planner = make_planner(run, run.sizes, lambda size, batch_size: 0.0, lambda size: 0.0)
    return planner.plan(Length.of(None, len(run.inputs.images), None))


def dry_run(request: Request) -> DryRunResult:
    run = Run(request)
    rate = _EFFICIENCY * run.hardware.flops_per_second()

    @cache
    def step(size: int, batch_size: int) -> tuple[Cost, float, bool]:
        cost = cost_of(run, size, batch_size)
        seconds = cost.flops_per_image * batch_size / rate
        timed = seconds < _TRIAL_SECONDS and cost.memory_bytes < _TRIAL_BYTES
        return cost, time_step(run, size, batch_size, patience=1.0) if timed else seconds, timed

    planner = make_planner(run, run.sizes, lambda *sizes: step(*sizes)[1], lambda size: 0.0)
    plan = planner.plan(run.length)
    cost, seconds, timed = step(plan.image_size, plan.batch_size)
    resolved = run.recipe.flat() | {"image_size": plan.image_size, "batch_size": plan.batch_size}
    resolved["epochs"] = run.length.epochs
    if run.init:
        del resolved["architecture"]
    return DryRunResult(
        recipe=resolved,
        init=run.init,
        encoder_parameters=cost.encoder_parameters,
        trained_parameters=cost.trained_parameters,
        flops_per_image=cost.flops_per_image,
        images=plan.image_count,
        steps=plan.steps,
        memory_bytes=cost.memory_bytes,
        memory_bytes_per_image=cost.activation_bytes // plan.batch_size,
        seconds=plan.steps * seconds + plan.image_count * run.survey.decode_seconds,
        timed=timed,
        hardware=str(run.hardware),
    )
