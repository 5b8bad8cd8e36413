"""`suggest`: the next images to label."""

import random
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

import torch

from fewlabel.classify.suggest import rows_to_label
from fewlabel.data.images.band_statistics import measure_bands
from fewlabel.data.images.decode import decode_each, decode_whole, none_readable
from fewlabel.data.images.origins import Collection, Images, InMemory
from fewlabel.data.images.scan import first, in_sample_order, scan
from fewlabel.data.labels.columns import Columns
from fewlabel.data.labels.labelled import Labelled, read_labels
from fewlabel.data.labels.tables import write_table
from fewlabel.errors import InputError
from fewlabel.features.store import Embedder
from fewlabel.jobs.apply import ready_for
from fewlabel.models.bundle import Bundle
from fewlabel.results import Suggestions, skipped_list
from fewlabel.runtime.budget import Budget
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.progress import say

_LEAST_CHOICE = 4  # images for each suggestion, whatever the budget
_ENOUGH_CHOICE = 20  # with so many at hand, no more are embedded unless a budget is given
_USUAL_SECONDS = 300.0


def suggest(
    model: str,
    load: Callable[[], tuple[Bundle, Hardware]],
    source: Collection,
    out: Path | None,
    *,
    count: int,
    labels: Path | InMemory | None,
    columns: Columns,
    bands: Sequence[int],
    at_random: bool,
    budget: Budget,
    seed: int,
) -> Suggestions:
    images, skipped = scan(source), dict[str, str]()
    labelled = Labelled({}, {}) if labels is None else read_labels(labels, images, source, columns)
    free = {name: origin for name, origin in images.items() if name not in labelled.images}
    if not free:
        raise InputError(f"Every image in {source} has a label. Give other images, or no --labels.")
    if at_random:
        names, considered = _at_random(free, count, bands, seed, skipped), len(free)
    else:
        bundle, hardware = load()
        embedder = Embedder(ready_for(bundle, images, bands), hardware, skipped)
        embedder.recall(Path(model).expanduser())
        names, considered = _chosen(
            embedder, labelled, in_sample_order(free, seed), count, budget, seed
        )
    if len(names) < count:
        say(f"Only {len(names):,} readable images have no label.")
    if out:
        blank = ("label", "group") if labelled.groups else ("label",)
        write_table(out, ("path", *blank), [(name, *[""] * len(blank)) for name in names])
    return Suggestions(names, considered, skipped_list(skipped))


def _chosen(
    embedder: Embedder, labelled: Labelled, free: Images, count: int, budget: Budget, seed: int
) -> tuple[list[str], int]:
    seconds = 0.95 * budget.seconds if budget.limited else _USUAL_SECONDS
    known, halfway = None, budget.began + seconds / 2
    if labelled:
        known = embedder.embed(labelled.interleaved().images, deadline=halfway)
    candidates = embedder.at_hand(free)
    if budget.limited or len(candidates) < _ENOUGH_CHOICE * count:
        candidates = free
        embedder.embed(first(free, max(64, _LEAST_CHOICE * count)))
    pool = embedder.embed(candidates, deadline=budget.began + seconds)
    if len(pool.names) < len(free.keys() - embedder.skipped.keys()):
        say(
            f"Choosing among an even sample of {len(pool.names):,} of the {len(free):,} "
            "unlabelled images. A longer --budget looks at more."
        )
    names = [*(known.names if known else ()), *pool.names]
    features = torch.cat([known.features, pool.features]) if known else pool.features
    rows = rows_to_label(features, labelled.of(known.names) if known else [], count, seed=seed)
    return [names[row] for row in rows], len(pool.names)


def _at_random(
    free: Images, count: int, picked: Sequence[int], seed: int, skipped: dict[str, str]
) -> list[str]:
    order = {name: free[name] for name in random.Random(seed).sample([*free], len(free))}
    bands = measure_bands(free, picked)
    readable = decode_each(order, lambda origin: decode_whole(origin, side=8, bands=bands), skipped)
    if names := [name for name, _ in islice(readable, count)]:
        return names
    raise none_readable(free, skipped)
