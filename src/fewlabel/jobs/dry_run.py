"""`pretrain --dry-run`: what a run would be and cost, without writing anything."""

from functools import cache

from fewlabel.jobs.learning import make_planner, time_step
from fewlabel.jobs.run import Run
from fewlabel.recipes.plan import Plan
from fewlabel.request import Request
from fewlabel.results import DryRunResult
from fewlabel.runtime.budget import Length
from fewlabel.runtime.crew import process_count

_EFFICIENCY = 0.6  # the share of the matrix-multiply rate that training reaches on a CPU
_REPEATED = 4 / 3  # in turns, a forward pass is added to one forward and two back
# A step that is expected to stay within both is timed for real.
_TRIAL_SECONDS, _TRIAL_BYTES = 3.0, 2e9


def counted_plan(run: Run) -> Plan:
    """The sizes that a run with a count of steps has. They need no timing."""
    planner = make_planner(run, run.sizes, lambda size, batch_size: 0.0, lambda size: 0.0)
    return planner.plan(Length.of(None, len(run.inputs.images), None))


def dry_run(request: Request) -> DryRunResult:
    run = Run(request)
    rate = _EFFICIENCY * run.hardware.flops_per_second()

    processes = process_count()

    @cache
    def step(size: int, batch_size: int) -> tuple[float, bool]:
        cost = run.cost(size, batch_size)
        in_turns = run.hardware_for(size, batch_size).micro_batch is not None
        shared = cost.encoder_flops_per_image * (_REPEATED if in_turns else 1) / processes
        seconds = (shared + cost.flops_per_image - cost.encoder_flops_per_image) * batch_size / rate
        timed = seconds < _TRIAL_SECONDS and cost.memory_bytes() < _TRIAL_BYTES
        return time_step(run, size, batch_size, patience=1.0) if timed else seconds, timed

    planner = make_planner(run, run.sizes, lambda *sizes: step(*sizes)[0], lambda size: 0.0)
    plan = planner.plan(run.length)
    seconds, timed = step(plan.image_size, plan.batch_size)
    cost = run.cost(plan.image_size, plan.batch_size)
    micro_batch = run.hardware_for(plan.image_size, plan.batch_size).micro_batch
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
        memory_bytes=cost.memory_bytes(processes=processes, micro_batch=micro_batch),
        memory_bytes_per_image=max(cost.pass_bytes) if micro_batch else sum(cost.pass_bytes),
        micro_batch=micro_batch,
        seconds=plan.steps * seconds + plan.image_count * run.survey.decode_seconds,
        timed=timed,
        hardware=str(run.hardware),
    )
