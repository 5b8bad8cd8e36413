"""The stage that tunes the encoder itself, or trains one from random weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from fewlabel.data.images.origins import Images
from fewlabel.data.images.survey import cached_side, decode_sample
from fewlabel.index.backbones import Start
from fewlabel.index.training_images import training_images
from fewlabel.methods.base import Setup
from fewlabel.models.bundle import Bundle, save_bundle
from fewlabel.pipeline.inputs import Inputs, require_two_images
from fewlabel.pipeline.monitor import knn_monitor
from fewlabel.recipes.build import build_method, build_trainer, fitting_heads
from fewlabel.recipes.cost import Cost, count_cost, fitting_micro_batch
from fewlabel.recipes.recipe import Recipe
from fewlabel.recipes.sizes import SMALLEST_BATCH
from fewlabel.runtime.batch_norm import batch_norms
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import current_group
from fewlabel.runtime.progress import say
from fewlabel.storage.plan import Plan, TuningPlan
from fewlabel.storage.record import Training
from fewlabel.storage.training_run import Learnt, TrainingRun
from fewlabel.train.trainer import FEWEST_FOR_BATCH_NORM, Trainer

_SURELY_FITTING_PIXELS = 16 * 112**2  # in a batch; counting its cost would take longer than a step


@dataclass(frozen=True)
class TuningSetup:
    """A recipe on these images and this machine: whether it builds, and what a step costs."""

    recipe: Recipe
    start: Start
    images: Images
    hardware: Hardware
    _costs: dict[tuple[int, int], Cost] = field(default_factory=dict, init=False)

    def check(self) -> None:
        """Build the method once, so that settings it cannot use are refused before long work."""
        count, start = len(self.images), self.start
        require_two_images(count)
        batch_size = min(self.recipe.batch_size or SMALLEST_BATCH, count)
        smallest = start.at(start.sizes[0])
        build_method(
            self.recipe, smallest, batch_size=batch_size, image_count=count, seed=start.seed
        )

    def cost(self, image_size: int, batch_size: int) -> Cost:
        if (image_size, batch_size) not in self._costs:
            self._costs[image_size, batch_size] = count_cost(
                self.recipe,
                self.start.spec_at(image_size),
                Setup(image_size, batch_size, len(self.images), self.recipe.augment),
                bfloat16=self.hardware.dtype != torch.float32,
                recomputes=self.hardware.checkpoint_activations,
            )
        return self._costs[image_size, batch_size]

    def hardware_for(self, image_size: int, batch_size: int) -> Hardware:
        """With a micro-batch, if the user gave none and the batch would not fit at once."""
        hardware, processes = self.hardware, current_group()
        # The planner keeps its own batches small on a CPU. On a GPU, it knows no model's size.
        may_be_large = self.recipe.batch_size or hardware.device.type == "cuda"
        is_small = not may_be_large or batch_size * image_size**2 <= _SURELY_FITTING_PIXELS
        if hardware.micro_batch or is_small:
            return hardware
        with torch.device("meta"):
            has_batch_norm = bool(batch_norms(self.start.spec_at(image_size).build()))
        # The rest is for temporaries and pixels and, unless it is a GPU's, for other programs.
        share = 0.75 if hardware.device.type == "cuda" else 0.5
        size = fitting_micro_batch(
            self.cost(image_size, batch_size),
            processes=processes.size,
            available=min(processes.gather(hardware.memory_bytes())) * share,
            least=FEWEST_FOR_BATCH_NORM if has_batch_norm else 1,
        )
        return replace(hardware, micro_batch=size)

    def time_step(self, image_size: int, batch_size: int, *, patience: float) -> float:
        """Time a trainer that is then thrown away, on one batch of the images."""
        side = cached_side(image_size, self.start.survey.short_edge)
        trainer = build_trainer(
            self.recipe,
            self.start.at(image_size),
            decode_sample(self.images, self.start.bands, side=side, count=batch_size),
            batch_size=batch_size,
            hardware=self.hardware_for(image_size, batch_size),
            seed=self.start.seed,
            image_count=len(self.images),
        )
        return trainer.seconds_per_step(patience=patience)


def tune_encoder(
    start: Start, inputs: Inputs, plan: Plan, run: TrainingRun, *, eval_every: int | None = None
) -> Learnt | None:
    """The tuned encoder, or None if the plan gives this stage no time."""
    if not (tuning := plan.tuning):
        return None
    return run.once(lambda: _tune(start, inputs, plan, tuning, run, eval_every))


def _tune(
    start: Start,
    inputs: Inputs,
    plan: Plan,
    tuning: TuningPlan,
    run: TrainingRun,
    eval_every: int | None,
) -> Training:
    recipe, size, available = plan.recipe, tuning.image_size, len(inputs.images)
    if tuning.image_count < available:
        say(f"Learning from a sample of {tuning.image_count:,} of the {available:,} images.")
    uses_labels = recipe.method_settings.uses_labels
    images, image_list = training_images(
        inputs, tuning, start.bands, run.folder.record.image_list, uses_labels=uses_labels
    )
    run.folder.save_stage(image_list=image_list)
    require_two_images(len(images))
    batch_size = min(tuning.batch_size, len(images))
    if batch_size < (recipe.batch_size or 0):
        say(f"batch_size={recipe.batch_size} is more than the images, so a batch is all of them.")
    setup = TuningSetup(recipe, start, inputs.images, run.store.hardware)
    hardware, bundle = setup.hardware_for(size, batch_size), start.at(size)
    pays, asked = plan.compiles and hardware.can_compile, run.compile
    hardware = replace(hardware, compiles=pays if asked == "auto" else asked == "on")
    trainer = build_trainer(
        recipe, bundle, images, batch_size=batch_size, hardware=hardware, seed=start.seed
    )
    learnt = bundle.with_encoder(trainer.method.learnt_encoder()).at_size(start.learnt_size(size))
    learnt = replace(learnt, uses_labels=bundle.uses_labels or uses_labels)
    return run.take_steps(
        trainer,
        recipe.flat(),
        tuning.steps,
        title=f"{recipe.method} on {len(images):,} images: {size} px, ",
        images=inputs.images,
        skipped=image_list.left_out,
        save=partial(save_bundle, learnt, run.destination),
        remarks=list(_remarks(trainer, bundle)),
        deadline=plan.learning.ends if math.isfinite(plan.learning.ends) else None,
        max_epochs=recipe.max_epochs,
        monitor=knn_monitor(learnt, inputs, hardware, run.store.skipped, every=eval_every),
        follows_neighbours=trainer.method.example_kind == "neighbours",
    )


def _remarks(trainer: Trainer, start: Bundle) -> Iterator[str]:
    micro_batch = trainer.hardware.micro_batch
    if micro_batch and micro_batch * trainer.processes.size < trainer.batch_size:
        norm = " Batch norm sees only one turn's images." if batch_norms(start.encoder) else ""
        yield f"Each batch is taken in turns of --micro-batch {micro_batch}.{norm}"
    if trainer.hardware.compiles:
        yield "Compiling the encoder first, which takes a minute or two."
    if fitting_heads(start, trainer.method):
        yield "Continuing with the checkpoint's own head."
    elif start.heads:
        yield "The checkpoint's head does not fit this recipe, so a new one is trained."
