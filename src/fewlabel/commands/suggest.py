"""`suggest`: the next images to label."""

import random
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import compress, islice
from typing import Any

import torch

from fewlabel.classify.shares import rows_to_audit
from fewlabel.classify.suggest import rows_to_label
from fewlabel.commands.summaries import skipped_summary
from fewlabel.data.columns import AUDIT, RANDOM, SUGGESTED
from fewlabel.data.embeddings import Rows, holds_embeddings, read_embeddings
from fewlabel.data.images.band_statistics import measure_bands
from fewlabel.data.images.decode import decode_each, decode_whole, none_readable
from fewlabel.data.images.origins import Images
from fewlabel.data.labels.labelled import Labelled, read_labels
from fewlabel.data.labels.tables import write_table
from fewlabel.data.scan import first, in_sample_order, scan
from fewlabel.errors import InputError
from fewlabel.features.digests import digests
from fewlabel.features.extract import Features
from fewlabel.features.pacing import read_until
from fewlabel.features.predict import classifier_of
from fewlabel.features.store import FeatureStore
from fewlabel.index.build import quick_index
from fewlabel.models.bundle import (
    columns_for,
    load_bundle,
    ready_for,
    saved_tiling,
)
from fewlabel.options.labelling import SuggestOptions
from fewlabel.recipes.settings import settings_for
from fewlabel.results import Suggestions, skipped_list
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.tasks import task_for

_LEAST_CHOICE = 4  # images for each suggestion, whatever the budget
_USUAL_SECONDS, _INDEX_SHARE = 300.0, 0.75  # the rest is for the labelled images, and to choose


def run(options: SuggestOptions) -> Suggestions:
    source = options.images
    columns = columns_for(options.model, options.columns)
    labelled = Labelled({}, {}, syntax=columns.syntax)
    if options.audit:
        task_for(columns.syntax).require("suggest --audit")
    tiling = options.tiling(saved_tiling(options.model))
    images: Images = (
        read_embeddings(source, options.path_column)
        if holds_embeddings(source)
        else scan(source, path_column=options.path_column, tiling=tiling)
    )
    if options.labels:
        labelled = read_labels(options.labels, images, source, columns)
    if not (free := [name for name in images if name not in labelled.images]):
        raise InputError(f"Every image in {source} has a label. Give other images, or no --labels.")
    # `audit` finds the chance that each image had of being drawn, so it must see the same answers.
    hardware = select_hardware(options.device, options.precision)
    store = FeatureStore(hardware, quick=not options.audit)
    if options.random:
        names, considered = _at_random(images, free, options, store.skipped), len(free)
    elif options.audit:
        names, considered = _for_audit(store, images, free, options)
    elif isinstance(images, Rows):
        names, considered = _among_embeddings(images, labelled, options), len(free)
    else:
        names, considered = _among_images(store, images, labelled, options)
    if len(names) < options.n:
        say(f"Only {len(names):,} readable images have no label.")
    if options.out:
        blank = ("label", "group") if labelled.groups else ("label",)
        how = RANDOM if options.random else AUDIT if options.audit else SUGGESTED
        rows = [(name, *[""] * len(blank), how) for name in names]
        on_first(write_table)(options.out, ("path", *blank, "chosen"), rows)
    return Suggestions(names, considered, skipped_list(store.skipped))


def _among_embeddings(table: Rows, labelled: Labelled, options: SuggestOptions) -> list[str]:
    if options.names_model:
        say(f"IMAGES holds embeddings, so {options.model} is not used.")
    say(f"Choosing among {len(table) - len(labelled):,} embeddings.")
    return _chosen(Features([*table], torch.from_numpy(table.held.items)), labelled, options)


def _among_images(
    store: FeatureStore, images: Images, labelled: Labelled, options: SuggestOptions
) -> tuple[list[str], int]:
    """The names to label, and how many images they were chosen from."""
    images, deadline = in_sample_order(images, options.seed), _deadline(options)
    settings = settings_for(options.model, options.images, stack=options.stack, seed=options.seed)
    seconds = _INDEX_SHARE * (deadline - time.monotonic())
    index = quick_index(images, options, settings, store, seconds)
    known = read_until(
        store, index.model, labelled.interleaved().images, deadline, may_be_empty=True
    )
    free = {name: origin for name, origin in images.items() if name not in labelled.images}
    pool, others = index.read({n: free[n] for n in free if n in index.rows}), index.lacking(free)
    # Beyond the index, images are read if the user gave time for that.
    wanted = _LEAST_CHOICE * options.n - len(pool.names)
    if not options.budget.limited:
        others = first(others, max(wanted, 0))
    more = read_until(store, index.model, others, deadline, least=wanted, may_be_empty=True)
    if not (pool := Features.joined([pool, more])).names:
        raise none_readable(free, store.skipped)
    if len(pool.names) < len(free.keys() - store.skipped.keys()):
        say(
            f"Choosing among an even sample of {len(pool.names):,} of the {len(free):,} "
            "unlabelled images. A longer --budget looks at more."
        )
    return _chosen(Features.joined([known, pool]), labelled, options), len(pool.names)


@on_first
def _chosen(every: Features, labelled: Labelled, options: SuggestOptions) -> list[str]:
    known = {name: row for row, name in enumerate(every.names) if name in labelled.labels}
    rows = rows_to_label(
        every.features,
        labelled.of(known),
        options.n,
        seed=options.seed,
        probe=task_for(labelled.syntax).probe,
        labelled=[*known.values()],
    )
    return [every.names[row] for row in rows]


def _for_audit(
    store: FeatureStore, images: Images, unlabelled: list[str], options: SuggestOptions
) -> tuple[list[str], int]:
    bundle = load_bundle(options.model)
    classifier, bundle = classifier_of(bundle), ready_for(bundle, images)
    free = in_sample_order({name: images[name] for name in unlabelled}, options.seed)
    pool = read_until(store, bundle, free, _deadline(options), least=_LEAST_CHOICE * options.n)
    # Images whose labels the model learnt from could not stand for others.
    pixels = digests(bundle, {name: free[name] for name in pool.names})
    is_new = ~classifier.was_labelled(pixels[name] for name in pool.names)
    if not (names := [*compress(pool.names, is_new.tolist())]):
        raise InputError("The model learnt from the labels of all these images. Give others.")
    rows = rows_to_audit(
        classifier.probabilities(pool.features[is_new]), options.n, seed=options.seed
    )
    return [names[row] for row in rows], len(names)


def _deadline(options: SuggestOptions) -> float:
    budget = options.budget
    return budget.at(0.95) if budget.limited else budget.began + _USUAL_SECONDS


def _at_random(
    images: Images, unlabelled: list[str], options: SuggestOptions, skipped: dict[str, str]
) -> list[str]:
    shuffled = random.Random(options.seed).sample(unlabelled, len(unlabelled))
    if isinstance(images, Rows):  # each is readable
        return shuffled[: options.n]
    free, order = ({name: images[name] for name in own} for own in (unlabelled, shuffled))
    bands = measure_bands(free, options.bands, stack=options.stack)
    readable = decode_each(order, lambda origin: decode_whole(origin, side=8, bands=bands), skipped)
    if names := [name for name, _ in islice(readable, options.n)]:
        return names
    raise none_readable(free, skipped)


def summary(result: Suggestions, options: SuggestOptions) -> Iterator[str]:
    yield from skipped_summary(result.skipped)
    yield f"Wrote {len(result.paths):,} images to {options.out}."
    if options.audit:
        yield "Fill in the labels, and give the file to `audit` as --labels."
    elif options.random and not columns_for(options.model, options.columns).syntax.is_exclusive:
        yield "Fill in the labels, and give the file to `fit` as --test."
    elif options.random:
        yield "Fill in the labels, and give the file to `audit` as --labels, or to `fit` as --test."
    else:
        then = "add the rows to those you have" if options.labels else "give the file to `fit`"
        yield f"Fill in the labels, and {then}."
        yield "They are not a random sample. `suggest --random` and `--audit` draw samples."


def json_fields(result: Suggestions, options: SuggestOptions) -> dict[str, Any]:
    return asdict(result) | {"out": str(options.out)}
