"""The quick way to learn from public weights: run them once, and train one new block on that."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from fewlabel.augment.views import ViewSpec
from fewlabel.classify.estimate import retrieval_map
from fewlabel.data.images.decode import decode_each, decode_whole
from fewlabel.data.images.scan import first
from fewlabel.data.images.source import DecodedImages, StoredViews
from fewlabel.data.images.survey import cached_side
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import InputError
from fewlabel.features.extract import centre_crops, inference_batch_size
from fewlabel.jobs.learning import Training, model_size, once, take_steps
from fewlabel.jobs.run import Run
from fewlabel.methods.base import Setup
from fewlabel.models.bundle import Bundle, save_bundle
from fewlabel.models.last_block import LastBlock, Whitener, with_last_block
from fewlabel.models.vit import ViT
from fewlabel.recipes.recipe import (
    BUILT_IN,
    LAST_BLOCK_METHOD,
    Recipe,
    complete_recipe,
    recipe_from,
    stated_settings,
)
from fewlabel.recipes.taps import FEWEST_IMAGES, Option, TapPlan, plan_tap, taps_to_try
from fewlabel.runtime.crew import process_count
from fewlabel.runtime.files import write_tensors
from fewlabel.runtime.progress import say, track
from fewlabel.runtime.run_files import STORED_VIEWS
from fewlabel.train.batches import BatchMaker
from fewlabel.train.trainer import Trainer

FORMAT_VERSION = 1
_LONGEST_BUDGET = 3600  # with more, a CPU has the time to tune the encoder itself
_FEWEST_TO_CHOOSE_IT = 100  # images; among fewer, neighbours are mostly of another class
_STEPS, _BATCH_SIZE, _STEP_SECONDS, _STEPS_SHARE = 600, 256, 0.02, 0.15
_SAVE_EVERY_SECONDS = 60.0
_LABELS_TO_JUDGE_BY = 100


def last_block_recipe(run: Run) -> Recipe | None:
    """The recipe, if this `fit` learns a last block: by request, or because time is short."""
    request, start = run.request, run.pretrained
    if saved := run.folder.recorded("recipe"):
        return recipe_from(saved) if saved.get("learns") == "last-block" else None
    is_vit = start is not None and isinstance(start.encoder, ViT)
    if run.recipe.learns == "last-block":
        if not is_vit:
            raise InputError("A last block is added to a pretrained ViT. Give --init one.")
        return run.recipe
    name = f"{request.method or LAST_BLOCK_METHOD}-last-block"
    suits = (
        is_vit
        and name in BUILT_IN
        and not (request.recipe or request.overrides.keys() - {"image_size"})
        and run.length.timed
        and run.length.budget.seconds <= _LONGEST_BUDGET
        and run.hardware.device.type != "cuda"
        and process_count() == 1
        and run.bands.channels == 3  # other bands need a first layer that learns
        and len(run.inputs.images) >= _FEWEST_TO_CHOOSE_IT
    )
    stated = stated_settings(name, run.overrides) if suits else None
    return complete_recipe(stated, method=None, from_scratch=False) if stated else None


def learn_last_block(
    run: Run,
    recipe: Recipe,
    destination: Path,
    *,
    labelled: Labelled,
    time_to_score: Callable[[int], float],
) -> tuple[Bundle, Training]:
    def time_after(size: int, steps: int) -> float:
        return 2 + steps * _STEP_SECONDS + time_to_score(model_size(run, size))

    def train() -> Training:
        plan, deadline = run.recall("tap", TapPlan), math.inf
        if plan is None:
            plan = _make_plan(run, labelled, time_after)
            deadline = run.length.budget.at(1) - time_after(plan.image_size, plan.steps)
            run.folder.record("options", run.folder.recorded("options") | {"method": recipe.method})
            run.folder.record("recipe", recipe.flat())
            run.remember("tap", plan)
        return _train(run, recipe, plan, destination, deadline)

    learnt = once(run, destination, train)
    (run.folder.path / STORED_VIEWS).unlink(missing_ok=True)
    return learnt


def _make_plan(run: Run, labelled: Labelled, time_after: Callable[[int, int], float]) -> TapPlan:
    """Try the sizes in turn on some labelled images, for as long as the budget could use them."""
    budget, available = run.length.budget, len(run.inputs.images)
    steps = run.length.steps or max(
        1, int(min(_STEPS, _STEPS_SHARE * budget.seconds / _STEP_SECONDS))
    )
    count = max(_LABELS_TO_JUDGE_BY, 3 * len(labelled.counts()))
    sample, options = first(labelled.images, count), list[Option]()
    for size in run.sizes if run.length.timed else run.sizes[:1]:
        left = budget.left() - time_after(size, steps)
        if options:
            quickest = min(o.seconds * (size / o.image_size) ** 2 for o in options)
            if 2 * quickest * min(available, FEWEST_IMAGES) > left:
                break
        start = run.start_at(size)
        encoder, began = _vit(run, start), time.monotonic()
        depth = encoder.spec.depth
        batches = [
            (names, _read(run, encoder, pixels, depth))
            for names, pixels in centre_crops(start, sample, run.hardware, run.inputs.skipped)
        ]
        names = [name for batch, _ in batches for name in batch]
        labels, groups = labelled.of(names), labelled.related(names)
        readings = torch.cat([each for _, each in batches])
        seconds = (time.monotonic() - began) / len(labels) if run.length.timed else 1.0
        for tap in taps_to_try(depth):
            separation = retrieval_map(readings[:, tap.depth - 1, int(tap.mean)], labels, groups)
            if separation is None:  # with no evidence, stay near what the weights know
                separation = size * (not tap.mean)
            options.append(Option(tap, size, separation, seconds * tap.depth / depth, left))
    # The trials themselves took some of the time.
    options = [replace(o, time=budget.left() - time_after(o.image_size, steps)) for o in options]
    return plan_tap(options, available=available, steps=steps)


def _train(run: Run, recipe: Recipe, plan: TapPlan, destination: Path, deadline: float) -> Training:
    start, skipped = run.start_at(plan.image_size), dict[str, str]()
    encoder, tap = _vit(run, start), plan.tap
    say(
        f"Reading {plan.views} views of {plan.image_count:,} of the {len(run.inputs.images):,} "
        f"images at {plan.image_size} px: the {'mean' if tap.mean else 'class'} token after "
        f"block {tap.depth} of {encoder.spec.depth}."
    )
    readings = _stored_views(run, recipe, plan, skipped, deadline)
    count = readings.shape[1]
    run.require_pair(count)
    whitener = Whitener(tap, readings)
    vectors = torch.stack([whitener(view) for view in readings])
    batch_size = min(recipe.batch_size or min(_BATCH_SIZE, max(16, count // 4)), count)
    torch.manual_seed(run.seed + 1)
    setup = Setup(plan.image_size, batch_size, count, recipe.augment)
    trainer = Trainer(
        recipe.method_settings.build(LastBlock(vectors.shape[2], encoder.width), setup),
        StoredViews(vectors.numpy()),
        preprocessing=start.preprocessing,
        settings=recipe.optimizer,
        hardware=replace(run.hardware, bfloat16=False, micro_batch=None),
        batch_size=batch_size,
        seed=run.seed,
    )

    def save() -> None:
        block = trainer.method.learnt_encoder()
        assert isinstance(block, LastBlock)
        spec, model = with_last_block(encoder, whitener, block)
        learnt = replace(start, spec=spec, encoder=model, classifier=None, heads={})
        save_bundle(learnt.at_size(model_size(run, plan.image_size)), destination)

    epoch = count // batch_size
    stated = run.length.steps or (run.length.epochs or 0) * epoch
    steps = stated or min(plan.steps, recipe.max_epochs * epoch)
    title = f"a last block with {recipe.method} on {count:,} images: "
    return take_steps(run, recipe, trainer, steps, title=title, save=save, skipped=skipped)


def _stored_views(
    run: Run, recipe: Recipe, plan: TapPlan, skipped: dict[str, str], deadline: float
) -> Tensor:
    """The tap's readings [V, N, 2, D]. They are saved as they come, and a stopped run goes on."""
    path, start = run.folder.path / STORED_VIEWS, run.start_at(plan.image_size)
    encoder, size = _vit(run, start), plan.image_size
    parts, done, complete = [torch.empty(plan.views, 0, 2, encoder.width)], 0, False
    if path.exists():
        with safe_open(path, "pt") as file:
            parts, state = [file.get_tensor("readings")], json.loads(file.metadata()["state"])
        done, complete = sum(part.shape[1] for part in parts), state["complete"]
        skipped |= state["skipped"]

    def save() -> None:
        state = json.dumps({"complete": complete, "skipped": skipped})
        metadata = {"format_version": str(FORMAT_VERSION), "state": state}
        write_tensors(path, {"readings": torch.cat(parts, dim=1)}, metadata)

    readable = (
        item
        for item in first(run.inputs.images, plan.image_count).items()
        if item[0] not in skipped
    )
    decode = partial(decode_whole, side=cached_side(size, run.survey.short_edge), bands=run.bands)
    stream = decode_each(dict(islice(readable, done, None)), decode, skipped)
    at_once = max(1, inference_batch_size(size, run.hardware) // plan.views)
    spec, saved = ViewSpec(size, recipe.augment, plan.views), time.monotonic()
    try:
        with track("Reading", start=done) as update:
            while not complete and (batch := [each for _, each in islice(stream, at_once)]):
                pixels, shapes = (
                    np.stack([d.pixels for d in batch]),
                    np.array([d.shape for d in batch]),
                )
                maker = BatchMaker(
                    DecodedImages(pixels, shapes), start.preprocessing, run.hardware.device
                )
                seed = int(np.random.SeedSequence([run.seed, 2, done]).generate_state(1)[0])
                (view,) = maker.make(
                    np.arange(len(batch)), [spec], torch.Generator().manual_seed(seed)
                ).views
                readings = _read(run, encoder, view.render(view.images), plan.tap.depth)
                parts.append(readings[:, -1].unflatten(0, (plan.views, -1)).clone())
                done += len(batch)
                update(done, plan.image_count)
                complete = time.monotonic() > deadline and done >= 64
                if time.monotonic() - saved > (run.conduct.save_every or _SAVE_EVERY_SECONDS):
                    save()
                    saved = time.monotonic()
        complete = True
    finally:
        save()
    return torch.cat(parts, dim=1)


def _vit(run: Run, start: Bundle) -> ViT:
    assert isinstance(start.encoder, ViT)
    return start.encoder.to(run.hardware.device).eval()


@torch.no_grad()
def _read(run: Run, encoder: ViT, pixels: Tensor, depth: int) -> Tensor:
    with run.hardware.autocast():
        return torch.stack([encoder.pooled_tokens(pixels, d + 1) for d in range(depth)], 1).cpu()
