"""The stage of a default `fit`: read the encoders' layers once, whiten them, and train heads."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fewlabel.augment.views import ViewSpec
from fewlabel.data.images.origins import Images
from fewlabel.data.images.scan import first
from fewlabel.data.images.survey import cached_side
from fewlabel.errors import Collapsed
from fewlabel.features.extract import prepared_encoder
from fewlabel.features.views import FEWEST_IMAGES, ViewReader
from fewlabel.index.adapt import tune_encoder
from fewlabel.index.backbones import Start
from fewlabel.index.whitening import learn_whitening
from fewlabel.models.bundle import Bundle, save_bundle
from fewlabel.models.joined import Joined
from fewlabel.models.last_block import LastBlock
from fewlabel.models.representation import Head
from fewlabel.pipeline.inputs import Inputs, require_two_images
from fewlabel.pipeline.last_block import stated_steps, stored_views_trainer
from fewlabel.recipes.recipe import Recipe, recipe_from
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import STORED_VIEWS
from fewlabel.storage.plan import JoiningPlan, Plan, Slot
from fewlabel.storage.record import RunFolder, RunRecord, Training, read_record
from fewlabel.storage.training_run import Learnt, TrainingRun
from fewlabel.train.run_log import USUAL_SAVE_SECONDS
from fewlabel.train.trainer import Trainer

_HEAD_WIDTH = 192
_TUNED = "tuned"  # the folder, within the learnt model's, of the tuning's own run


def join_encoders(
    start: Start, inputs: Inputs, plan: Plan, run: TrainingRun, heads: Sequence[Recipe]
) -> Learnt | None:
    """The joined model, or None if the plan gives this stage no time."""
    if not (joining := plan.joining):
        return None

    def learn() -> Training:
        members = start.members_at(joining.image_size) + _tuned(start, inputs, plan, joining, run)
        plain, views, images = _read(members, start, inputs.images, plan, joining, run)
        return _learn(members, plain, views, images, [plan.recipe, *heads[1:]], start, plan, run)

    return run.once(learn)


def _tuned(
    start: Start, inputs: Inputs, plan: Plan, joining: JoiningPlan, run: TrainingRun
) -> list[Bundle]:
    """A tuned copy of the start, if the plan has time for one."""
    if not (joining.tuning and joining.tuning_recipe):
        return []
    path = run.destination / _TUNED
    folder = RunFolder(path, RunRecord(data={}, options={}), read_record(path))
    ends = plan.learning.ends - 2 * joining.seconds
    own = replace(
        plan, recipe=recipe_from(joining.tuning_recipe), tuning=joining.tuning, learning=Slot(ends)
    )
    try:
        tuned = tune_encoder(start, inputs, own, replace(run, folder=folder, destination=path))
    except Collapsed:
        say("The tuning collapsed, so only the frozen encoders are joined.")
        return []
    return [tuned.bundle.at_size(joining.image_size)] if tuned else []


def _read(
    members: list[Bundle],
    start: Start,
    images: Images,
    plan: Plan,
    joining: JoiningPlan,
    run: TrainingRun,
) -> tuple[Tensor, Tensor, Images]:
    """The pooled layers of N images [N, T] and of views of the first n [V, n, T]; those images."""
    size, count, hardware = joining.image_size, joining.image_count, run.store.hardware
    layers = sum(1 + len(each.encoder.layers) for each in members)
    say(
        f"Reading {count:,} of the {len(images):,} images at {size} px, and "
        f"{joining.views * joining.viewed_count:,} views of them: {layers} features from "
        f"{len(members)} encoder{'s' * (len(members) > 1)}."
    )
    now, deadline = time.monotonic(), plan.learning.deadline()
    share = count / (count + joining.views * joining.viewed_count)
    run.store.read_pooled(members, first(images, FEWEST_IMAGES))  # however late it is
    found = run.store.read_pooled(
        members, first(images, count), deadline=now + share * (deadline - now)
    )
    rows = {name: row for row, name in enumerate(found.names)}
    reached = 1 + [*images].index(found.names[-1])  # a resumed run must read the same
    run.folder.save_stage(joining=joining.model_copy(update={"image_count": reached}))

    encoders = [prepared_encoder(each, run.store.hardware_for(each)) for each in members]
    viewed = {name: images[name] for name in found.names[: joining.viewed_count]}
    views, skipped = ViewReader(
        lambda pixels: torch.cat([each.pooled(pixels) for each in encoders], dim=1),
        found.features.shape[1:],
        members[0].preprocessing,
        ViewSpec(size, plan.recipe.augment, joining.views),
        cached_side(size, start.survey.short_edge),
        hardware,
        start.seed,
    ).read(
        viewed,
        run.folder.path / STORED_VIEWS,
        deadline=deadline,
        save_every=run.options.save_every or USUAL_SAVE_SECONDS,
    )
    require_two_images(views.shape[1])
    run.store.skipped.update(skipped)
    kept = {name: images[name] for name in rows if name not in skipped}
    return found.features[[rows[name] for name in kept]] if skipped else found.features, views, kept


def _learn(
    members: list[Bundle],
    plain: Tensor,
    views: Tensor,
    images: Images,
    recipes: Sequence[Recipe],
    start: Start,
    plan: Plan,
    run: TrainingRun,
) -> Training:
    """The first head trains as any run does. The others take seconds, so a resume repeats them."""
    assert plan.joining
    first_member, most = members[0], plan.joining.steps
    widths = [each.encoder.pooled_widths(first_member.image_size) for each in members]
    whitening = on_first(learn_whitening)(plain, widths, views)
    whitened = torch.stack([whitening.whitened(each) for each in (plain[: views.shape[1]], *views)])
    trainers = {
        recipe.method: stored_views_trainer(
            recipe, whitened, _HEAD_WIDTH, first_member, run.store.hardware, start.seed
        )
        for recipe in recipes
    }

    def steps(recipe: Recipe) -> int:
        return stated_steps(plan.length, recipe, trainers[recipe.method], most)

    def save() -> None:
        for recipe in recipes[1:]:
            for step in range(steps(recipe)):
                trainers[recipe.method].step(step, step / steps(recipe))
        heads = {method: _head(trainer, whitened[0]) for method, trainer in trainers.items()}
        joined = Joined(
            [(each.spec, each.encoder) for each in members], whitening.with_heads(heads)
        )
        save_bundle(first_member.with_encoder(joined, joined.spec), run.destination)

    return run.take_steps(
        trainers[recipes[0].method],
        recipes[0].flat(),
        steps(recipes[0]),
        title=f"heads with {' and '.join(trainers)} on {whitened.shape[1]:,} images: ",
        images=images,
        skipped={name: why for name, why in run.store.skipped.items() if name not in images},
        save=save,
    )


@torch.no_grad()
def _head(trainer: Trainer, whitened: Tensor) -> Head:
    learnt = trainer.method.learnt_encoder()
    assert isinstance(learnt, LastBlock)
    head = Head(learnt.channels, learnt.width)
    head.layer.load_state_dict(learnt.as_linear())
    head.centre.copy_(torch.nn.functional.gelu(head.layer(whitened)).mean(dim=0))
    return head
