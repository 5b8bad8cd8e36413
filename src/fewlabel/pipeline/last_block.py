"""The stage that keeps the encoder frozen, runs it once, and trains one new block on that."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fewlabel.augment.views import ViewSpec
from fewlabel.data.images.origins import Images
from fewlabel.data.images.scan import first
from fewlabel.data.images.source import StoredViews
from fewlabel.data.images.survey import cached_side
from fewlabel.features.views import ViewReader
from fewlabel.index.backbones import Start
from fewlabel.methods.base import Setup
from fewlabel.models.bundle import Bundle, save_bundle
from fewlabel.models.last_block import LastBlock, Whitener, with_last_block
from fewlabel.pipeline.inputs import Inputs, require_two_images
from fewlabel.recipes.recipe import Recipe
from fewlabel.recipes.sizes import last_block_batch_size
from fewlabel.runtime.budget import Length
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import STORED_VIEWS
from fewlabel.storage.plan import LastBlockPlan, Plan
from fewlabel.storage.record import Training
from fewlabel.storage.training_run import Learnt, TrainingRun
from fewlabel.train.run_log import USUAL_SAVE_SECONDS
from fewlabel.train.trainer import Trainer

NEEDS_A_VIT = "A last block is added to a pretrained ViT. Give --init one."


def learn_last_block(start: Start, inputs: Inputs, plan: Plan, run: TrainingRun) -> Learnt | None:
    """The start with a new last block, or None if the plan gives this stage no time."""
    if not (block := plan.last_block):
        return None
    return run.once(lambda: _learn(start, inputs.images, plan, block, run))


def _learn(
    start: Start, images: Images, plan: Plan, block: LastBlockPlan, run: TrainingRun
) -> Training:
    recipe, size, layer = plan.recipe, block.image_size, block.layer
    bundle, hardware = start.at(size), run.store.hardware
    vit = bundle.encoder.require_vit(NEEDS_A_VIT)
    say(
        f"Reading {block.views} views of {block.image_count:,} of the {len(images):,} images at "
        f"{size} px: the {'mean' if layer.mean else 'class'} token after block {layer.depth} of "
        f"{vit.spec.depth}."
    )
    views, side = (
        ViewSpec(size, recipe.augment, block.views),
        cached_side(size, start.survey.short_edge),
    )
    encode = partial(vit.to(hardware.device).eval().pooled_tokens, depth=layer.depth)
    reader = ViewReader(
        encode, (2, vit.width), bundle.preprocessing, views, side, hardware, start.seed
    )
    tokens, skipped = reader.read(
        first(images, block.image_count),
        run.folder.path / STORED_VIEWS,
        deadline=plan.learning.deadline(),
        save_every=run.options.save_every or USUAL_SAVE_SECONDS,
    )
    require_two_images(count := tokens.shape[1])
    whitener = on_first(Whitener)(layer, tokens)
    vectors = torch.stack([whitener(view) for view in tokens])
    trainer = stored_views_trainer(recipe, vectors, vit.width, bundle, hardware, start.seed)

    def save() -> None:
        trained = trainer.method.learnt_encoder()
        assert isinstance(trained, LastBlock)
        spec, encoder = with_last_block(vit, whitener, trained)
        learnt = bundle.with_encoder(encoder, spec).at_size(start.learnt_size(size))
        save_bundle(learnt, run.destination)

    return run.take_steps(
        trainer,
        recipe.flat(),
        stated_steps(plan.length, recipe, trainer, block.steps),
        title=f"a last block with {recipe.method} on {count:,} images: ",
        images=images,
        skipped=skipped,
        save=save,
    )


def stored_views_trainer(
    recipe: Recipe, vectors: Tensor, width: int, bundle: Bundle, hardware: Hardware, seed: int
) -> Trainer:
    """For one hidden layer of this `width`, on whitened views [V, N, D] that `bundle` has read."""
    count = vectors.shape[1]
    batch_size = last_block_batch_size(recipe.batch_size, count)
    torch.manual_seed(seed + 1)
    setup = Setup(bundle.image_size, batch_size, count, recipe.augment)
    return Trainer(
        recipe.method_settings.build(LastBlock(vectors.shape[2], width), setup),
        StoredViews(vectors.numpy()),
        preprocessing=bundle.preprocessing,
        settings=recipe.optimizer,
        hardware=replace(hardware, bfloat16=False, float16=False, micro_batch=None),
        batch_size=batch_size,
        seed=seed,
    )


def stated_steps(length: Length, recipe: Recipe, trainer: Trainer, planned: int) -> int:
    """The steps that the user asked for, or else those planned, within the recipe's epochs."""
    epoch = len(trainer.images) // trainer.batch_size
    return length.steps or (length.epochs or 0) * epoch or min(planned, recipe.max_epochs * epoch)
