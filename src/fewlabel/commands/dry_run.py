"""`pretrain --dry-run`: what a run would be and cost, without writing anything."""

import json
from collections.abc import Iterator
from functools import cache

from fewlabel.features.store import FeatureStore
from fewlabel.index.adapt import TuningSetup
from fewlabel.index.backbones import load_backbones
from fewlabel.index.planner import Afterwards, Rates, plan_tuning, trial_sizes, untimed_tuning
from fewlabel.index.planning import describe_work
from fewlabel.index.training_images import require_two_images
from fewlabel.options.learning import DryRunOptions
from fewlabel.options.shared import MemoryOptions
from fewlabel.pipeline.inputs import read_inputs
from fewlabel.recipes.settings import resolve_settings
from fewlabel.results import DryRunResult
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.process_group import current_group
from fewlabel.runtime.progress import duration

_EFFICIENCY = 0.6  # the share of the matrix-multiply rate that training reaches on a CPU
_REPEATED = 4 / 3  # in turns, a forward pass is added to one forward and two back
# A step that is expected to stay within both is timed for real.
_TRIAL_SECONDS, _TRIAL_BYTES = 3.0, 2e9


def run(options: DryRunOptions) -> DryRunResult:
    settings, processes = resolve_settings(options), current_group()
    hardware, inputs = select_hardware(**options.values_of(MemoryOptions)), read_inputs(options)
    start = load_backbones(settings, inputs.images, inputs.bands)
    require_two_images(len(inputs.images))
    setup = TuningSetup(settings.recipe, start, inputs.images, hardware)
    rate = processes.from_first(_EFFICIENCY * hardware.flops_per_second())

    @cache
    def step(size: int, batch_size: int) -> tuple[float, bool]:
        """The seconds that it takes, and whether they were timed."""
        cost = setup.cost(size, batch_size)
        in_turns = setup.hardware_for(size, batch_size).micro_batch is not None
        shared = cost.encoder_flops_per_image * (_REPEATED if in_turns else 1) / processes.size
        seconds = (shared + cost.flops_per_image - cost.encoder_flops_per_image) * batch_size / rate
        timed = seconds < _TRIAL_SECONDS and cost.memory_bytes() < _TRIAL_BYTES
        return setup.time_step(size, batch_size, patience=1.0) if timed else seconds, timed

    work = describe_work(start, inputs.images, settings, FeatureStore(hardware), Afterwards())
    rates, budget = Rates(), settings.length.budget
    if settings.length.timed:
        size, batch_size = trial_sizes(work, settings.recipe)
        tuning = step(size, batch_size)[0] / batch_size / size**2
        rates = processes.from_first(Rates(budget.seconds - budget.spent(), tuning=tuning))
    plan = plan_tuning(work, settings.recipe, rates)
    plan = plan or untimed_tuning(work, settings.recipe).model_copy(update={"steps": 0})
    sizes = plan.image_size, plan.batch_size
    (seconds, timed), cost = step(*sizes), setup.cost(*sizes)
    micro_batch = setup.hardware_for(*sizes).micro_batch
    resolved = settings.recipe.flat() | {"image_size": sizes[0], "batch_size": sizes[1]}
    resolved["epochs"] = settings.length.epochs
    if settings.init:
        del resolved["architecture"]
    return DryRunResult(
        recipe=resolved,
        init=settings.init,
        encoder_parameters=cost.encoder_parameters,
        trained_parameters=cost.trained_parameters,
        flops_per_image=cost.flops_per_image,
        images=plan.image_count,
        steps=plan.steps,
        memory_bytes=cost.memory_bytes(processes=processes.size, micro_batch=micro_batch),
        memory_bytes_per_image=max(cost.pass_bytes) if micro_batch else sum(cost.pass_bytes),
        micro_batch=micro_batch,
        seconds=plan.steps * seconds + plan.image_count * start.survey.decode_seconds,
        timed=timed,
        hardware=str(hardware),
    )


def summary(result: DryRunResult, options: DryRunOptions) -> Iterator[str]:
    recipe = dict(result.recipe)
    unsourced = recipe.pop("unsourced")
    for key, value in recipe.items():
        guessed = key in unsourced or key.partition(".")[0] in unsourced
        setting = f"# {key} is not set" if value is None else f"{key} = {json.dumps(value)}"
        yield f"{setting}  # unsourced: our choice, not a published value" if guessed else setting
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
