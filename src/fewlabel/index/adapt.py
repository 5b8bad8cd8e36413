"""Adapting the backbone to the images, or training one from random weights, by the one loop."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from fewlabel.data.images.origins import Images
from fewlabel.data.images.survey import cached_side, decode_sample
from fewlabel.data.scan import first
from fewlabel.errors import Collapsed, Diverged
from fewlabel.features.extract import Features
from fewlabel.index.backbones import Backbones
from fewlabel.index.extract import whitened_rows
from fewlabel.index.planner import Plan, learnt_size, trainable
from fewlabel.index.training_images import require_two_images, training_images
from fewlabel.methods.base import Setup
from fewlabel.models.bundle import Bundle, save_bundle
from fewlabel.recipes.build import build_method, build_trainer, fitting_heads
from fewlabel.recipes.cost import Cost, count_cost, fitting_micro_batch
from fewlabel.recipes.recipe import Recipe
from fewlabel.recipes.sizes import SMALLEST_BATCH
from fewlabel.runtime.batch_norm import batch_norms
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import current_group
from fewlabel.runtime.progress import say
from fewlabel.storage.record import Training
from fewlabel.storage.training_run import Learnt, TrainingRun
from fewlabel.train.loop import Monitor
from fewlabel.train.trainer import FEWEST_FOR_BATCH_NORM, Trainer

_SURELY_FITTING_PIXELS = 16 * 112**2  # in a batch; counting its cost would take longer than a step


@dataclass(frozen=True)
class TuningSetup:
    """A recipe on these images and this machine: whether it builds, and what a step costs."""

    recipe: Recipe
    backbones: Backbones
    images: Images
    hardware: Hardware
    _costs: dict[tuple[int, int], Cost] = field(default_factory=dict, init=False)

    @property
    def _count(self) -> int:
        return trainable(len(self.images), self.recipe)

    def check(self) -> None:
        """Build the method once, so that settings it cannot use are refused before long work."""
        count, backbones = self._count, self.backbones
        require_two_images(count)
        batch_size = min(self.recipe.batch_size or SMALLEST_BATCH, count)
        smallest = backbones.first(backbones.sizes[0])
        build_method(
            self.recipe, smallest, batch_size=batch_size, image_count=count, seed=backbones.seed
        )

    def cost(self, image_size: int, batch_size: int) -> Cost:
        if (image_size, batch_size) not in self._costs:
            self._costs[image_size, batch_size] = count_cost(
                self.recipe,
                self.backbones.spec_at(image_size),
                Setup(image_size, batch_size, self._count, self.recipe.augment),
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
            has_batch_norm = bool(batch_norms(self.backbones.spec_at(image_size).build()))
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
        side = cached_side(image_size, self.backbones.survey.short_edge)
        trainer = build_trainer(
            self.recipe,
            self.backbones.first(image_size),
            decode_sample(self.images, self.backbones.bands, side=side, count=batch_size),
            batch_size=batch_size,
            hardware=self.hardware_for(image_size, batch_size),
            seed=self.backbones.seed,
            image_count=self._count,
        )
        return trainer.seconds_per_step(patience=patience)


def adapt(
    backbones: Backbones,
    images: Images,
    plan: Plan,
    run: TrainingRun,
    indexed: Features | None = None,
) -> Bundle | None:
    """A copy of the first backbone after the plan's steps, if there are any and they succeed."""
    if not plan.tuning or run.has_given_up:
        return None
    try:
        return _unless_collapsed(tune(backbones, images, plan, run, indexed=indexed))
    except (Collapsed, Diverged) as error:
        # Settings that the user chose, and that diverge, are theirs to mend.
        if not backbones.pretrained or (isinstance(error, Diverged) and plan.work.must_tune):
            raise
        say(f"Warning: {error}\nThe index is made with the frozen backbone instead.")
        run.give_up(str(error))
        return None


def _unless_collapsed(learnt: Learnt) -> Bundle:
    if learnt.training.collapse:
        raise Collapsed(learnt.training.collapse)
    return learnt.bundle


def tune(
    backbones: Backbones,
    images: Images,
    plan: Plan,
    run: TrainingRun,
    *,
    classes: Mapping[str, int] | None = None,  # of any labelled images; an index is given none
    monitor: Callable[[Bundle], Monitor | None] = lambda _: None,  # for the model as it learns
    indexed: Features | None = None,  # for a method that starts from an index, if there is one
) -> Learnt:
    """Train the first backbone, unless an earlier command finished that."""
    return run.once(lambda: _tune(backbones, images, plan, run, classes or {}, monitor, indexed))


def _tune(
    backbones: Backbones,
    images: Images,
    plan: Plan,
    run: TrainingRun,
    classes: Mapping[str, int],
    monitor: Callable[[Bundle], Monitor | None],
    indexed: Features | None,
) -> Training:
    recipe, tuning = plan.recipe, plan.tuning
    assert tuning
    size, uses_labels = tuning.image_size, recipe.method_settings.uses_labels
    if tuning.image_count < len(images):
        say(f"Learning from a sample of {tuning.image_count:,} of the {len(images):,} images.")
    source, image_list = training_images(
        images,
        classes,
        tuning,
        backbones.bands,
        run.folder.record.image_list,
        uses_labels=uses_labels,
    )
    run.folder.save_stage(image_list=image_list)
    require_two_images(len(source))
    batch_size = min(tuning.batch_size, len(source))
    if batch_size < (recipe.batch_size or 0):
        say(f"batch_size={recipe.batch_size} is more than the images, so a batch is all of them.")
    setup = TuningSetup(recipe, backbones, images, run.store.hardware)
    hardware, start = setup.hardware_for(size, batch_size), backbones.first(size)
    if backbones.aspect != 1:  # crops then keep their shape, as the images will when they are read
        start = start.framed(whole=False)
    pays, asked = plan.compiles and hardware.can_compile, run.compile
    hardware = replace(hardware, compiles=pays if asked == "auto" else asked == "on")
    trainer = build_trainer(
        recipe, start, source, batch_size=batch_size, hardware=hardware, seed=backbones.seed
    )
    if recipe.method_settings.starts_from_index:
        chosen = first(images, tuning.image_count)
        kept = {name: each for name, each in chosen.items() if name not in image_list.left_out}
        indexed = indexed or whitened_rows(
            backbones.frozen.at_size(size), kept, plan, run.store, backbones.seed
        )
        rows, unreadable = indexed.by_name(), torch.zeros(indexed.features.shape[1])
        own = torch.stack([rows.get(name, unreadable) for name in kept])
        trainer.method.without_extras().start_from(own)
    learnt = start.with_encoder(trainer.method.learnt_encoder()).at_size(
        learnt_size(plan.work, size)
    )
    learnt = replace(learnt, uses_labels=start.uses_labels or uses_labels)
    return run.take_steps(
        trainer,
        recipe.flat(),
        tuning.steps,
        title=f"{recipe.method} on {len(source):,} images: {size} px, ",
        skipped=image_list.left_out,
        save=partial(save_bundle, learnt, run.destination),
        remarks=list(_remarks(trainer, start)),
        deadline=plan.tuning_ends,
        max_epochs=recipe.max_epochs,
        monitor=monitor(learnt),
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
