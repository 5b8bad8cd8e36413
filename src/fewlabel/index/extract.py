"""Reading the encoders' layers for the images and their views, as far as the budget allows."""

import time
from dataclasses import dataclass
from itertools import groupby

import torch

from fewlabel.data.images.decode import none_readable
from fewlabel.data.images.origins import Images
from fewlabel.data.images.survey import cached_side
from fewlabel.data.scan import first
from fewlabel.features.extract import Features, Views
from fewlabel.features.pacing import chunk_size, in_chunks
from fewlabel.features.store import FeatureStore
from fewlabel.index.patterns import learn_patterns, patches_of
from fewlabel.index.planner import FEWEST_IMAGES, FIRST_VIEWS, Plan, seconds_after_reading
from fewlabel.index.whitening import VIEWED_IMAGES, learn_whitening
from fewlabel.models.bundle import Bundle
from fewlabel.models.joined import Ensemble, in_rows
from fewlabel.models.layout import Layout
from fewlabel.models.representation import Representation
from fewlabel.runtime.hardware import cpu_slowness
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.storage.plan import ReadingPlan

_AS_IT_IS = -1  # in place of a view's number

Reading = tuple[int, str]  # the number of a view, and the image's name


@dataclass(frozen=True)
class Layers:
    ensemble: Bundle  # at the plan's size
    images: Features  # [N, T]
    views: Features  # [M, T], each by the name of its image
    plan: ReadingPlan  # with the counts that were reached


def extract_layers(
    ensemble: Bundle, images: Images, plan: Plan, store: FeatureStore, seed: int
) -> Layers:
    """The work goes in a fixed order, so the two counts say exactly what was read."""
    reading, work = plan.reading, plan.work
    assert reading
    ensemble = _with_patches(ensemble.at_size(reading.image_size), images, reading, store)
    order = reading_order([*images][: reading.image_count], reading.view_count)
    read: dict[int, list[Features]] = {}
    image_count = view_count = 0

    def seconds_left(done: int, seconds_each: float) -> float:
        if reading.seconds is None or not any(part.names for part in read[_AS_IT_IS]):
            return float("inf")
        after = seconds_after_reading(work, image_count, view_count, seconds_each, cpu_slowness())
        return plan.reading_deadline(image_count) - time.monotonic() - after

    height, width = ensemble.encoder.shape(reading.image_size)
    say(f"Reading the images, and augmented views of them, at {width} by {height} px.")
    size = 2 * max(1, chunk_size(ensemble, store.hardware) // 2)
    for chunk in in_chunks(order, size, seconds_left, least=2 * FEWEST_IMAGES, title="Reading"):
        for number, own in groupby(sorted(chunk, key=_view_number), _view_number):
            chosen = {name: images[name] for _, name in own}
            views = None if number == _AS_IT_IS else _views(ensemble, plan, seed, number)
            found = store.read(ensemble, chosen, views=views, may_be_empty=True)
            read.setdefault(number, []).append(found)
            image_count += 0 if views else len(chosen)
            view_count += len(chosen) if views else 0
    if not any(part.names for part in read[_AS_IT_IS]):
        raise none_readable(images, store.skipped)
    plain, *changed = (Features.joined(parts) for parts in read.values())
    reached = plan.with_counts(image_count, view_count).reading
    assert reached
    return Layers(ensemble, plain, Features.joined(changed), reached)


def whitening_of_layers(ensemble: Bundle, images: Features, views: Features) -> Representation:
    assert isinstance(ensemble.encoder, Ensemble)
    rows = {name: row for row, name in enumerate(images.names)}
    owners = [rows[name] for name in views.names]
    widths = ensemble.encoder.layer_widths(ensemble.image_size)
    whitening = on_first(learn_whitening)(images.features, widths, views.features, owners)
    return whitening.requires_grad_(False)


def whitened_rows(
    ensemble: Bundle, images: Images, plan: Plan, store: FeatureStore, seed: int
) -> Features:
    """A quick index, for a method to start from in a run that makes no other."""
    say(f"Finding the neighbours of {len(images):,} images.")
    plain = store.read(ensemble, images)
    viewed = {name: images[name] for name in plain.names[:FIRST_VIEWS]}
    views = store.read(ensemble, viewed, views=_views(ensemble, plan, seed, 0))
    return Features(
        plain.names, whitening_of_layers(ensemble, plain, views).whitened(plain.features)
    )


def _views(ensemble: Bundle, plan: Plan, seed: int, number: int) -> Views:
    augmentation, size = plan.recipe.augment, ensemble.image_size
    height, width = ensemble.encoder.shape(size)
    if height != width:  # a quarter turn would squeeze a long image into its width
        augmentation = augmentation.model_copy(update={"transpose": 0.0})
    return Views(augmentation, cached_side(size, plan.work.survey.long_edge), seed, number)


def _with_patches(
    bundle: Bundle, images: Images, reading: ReadingPlan, store: FeatureStore
) -> Bundle:
    """The ensemble with what it reads from single patches: their layout, and any patterns."""
    assert isinstance(bundle.encoder, Ensemble)
    if not reading.layout_images:
        return bundle
    layout = _learn_layout(bundle, first(images, reading.layout_images), store)
    sample = first(images, reading.pattern_images)
    patterns = learn_patterns(bundle, sample, store) if sample else None
    ensemble = bundle.encoder.seeking(layout, patterns)
    return bundle.with_encoder(ensemble, ensemble.spec)


@on_first
@torch.no_grad()
def _learn_layout(ensemble: Bundle, images: Images, store: FeatureStore) -> Layout | None:
    if not (patches := [each for _, each in patches_of(ensemble, images, store)]):
        return None
    return Layout.of(in_rows(torch.stack(patches), *ensemble.encoder.shape(ensemble.image_size)))


def reading_order(names: list[str], view_count: int) -> list[Reading]:
    """First each image with a view, then the images that get none, and then further views."""
    viewed = names[:VIEWED_IMAGES]
    views = [(at // len(viewed), viewed[at % len(viewed)]) for at in range(view_count)]
    plain = [(_AS_IT_IS, name) for name in names]
    pairs = [each for pair in zip(plain, views[: len(viewed)], strict=False) for each in pair]
    return [*pairs, *plain[len(pairs) // 2 :], *views[len(viewed) :]]


def _view_number(reading: Reading) -> int:
    return reading[0]
