"""Patterns that the labels pick, for a fault that is rare, or that hides in busy images.

They replace an index's own if they tell the classes apart clearly better than any of its spaces.
A labelled image's strengths always come from the other folds' labels, so they look as a new
image's do, and cross-validation does not see an image recognise itself.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from fewlabel.classify.folds import FOLDS
from fewlabel.classify.instances import FEWEST_IMAGES, class_directions
from fewlabel.classify.retrieval import memberships, numbered, regression_map, retrieval_map
from fewlabel.data.images.origins import Images
from fewlabel.data.labels.labelled import Labelled
from fewlabel.features.extract import Features
from fewlabel.index.index import Index
from fewlabel.index.patterns import patches_of, whitening_of
from fewlabel.models.joined import Joined
from fewlabel.models.patterns import Patterns, in_best_patches
from fewlabel.models.representation import Departure
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.storage.plan import ReadingPlan

_MOST_CLASSES, _TEACHERS = 9, 12  # images of each class that the directions come from
_LEAST_SAMPLE, _MOST_SAMPLE = 32, 600  # of the collection, that are read again
_LEAST_GAP = 0.25  # of the largest; a class with less has no pattern, as good parts have none
_MARGIN, _ABOVE_CHANCE = 0.05, 0.4  # of the retrieval score; a share of the way to a perfect one


def images_to_read(labelled: Labelled) -> int:
    """How many the trial takes, which the budget must allow for. None for many or small classes."""
    counts = labelled.counts().values()
    if len(counts) > _MOST_CLASSES or max(counts) <= FEWEST_IMAGES:
        return 0
    return _LEAST_SAMPLE + sum(min(count, _TEACHERS) for count in counts)


@dataclass(frozen=True)
class _Found:
    patterns: Patterns
    departure: Departure
    strengths: Features  # [N, K] of the labelled images, and of a sample of the others


def with_class_patterns(
    index: Index, images: Images, labelled: Labelled, reading: ReadingPlan | None
) -> Index:
    """The `index` of `images`, or else a smaller one whose patterns these labels picked."""
    joined = index.model.encoder
    if not (isinstance(joined, Joined) and joined.pattern_count and images_to_read(labelled)):
        return index
    known = index.read(labelled.images)
    # Half of what the plan could afford for its own patterns keeps the run near its budget.
    count = max(_LEAST_SAMPLE, reading.pattern_images // 2) if reading else _MOST_SAMPLE
    sample = {name: images[name] for name in index.names[: min(count, _MOST_SAMPLE)]}
    if not (found := _search(index, known, labelled.only(known.names), sample)):
        return index
    say("The classes differ in small parts of the images, so the model looks for those.")
    strengths, representation = found.strengths, copy.deepcopy(joined.representation)
    departure = representation.patterns = found.departure
    representation.spec = representation.spec.model_copy(update={"patterns": len(departure.centre)})
    ensemble = joined.ensemble.seeking(joined.ensemble.layout, found.patterns)
    encoder = Joined(ensemble, representation, joined.adapted)
    every = {**sample, **labelled.images}
    rest = index.read({name: every[name] for name in strengths.names}).features
    rows = torch.cat([rest[:, : -joined.pattern_count], departure(strengths.features)], dim=1)
    model = index.model.with_encoder(encoder, encoder.spec)
    return Index.of(model, Features(strengths.names, rows), index.store)


@on_first
@torch.no_grad()
def _search(index: Index, known: Features, labelled: Labelled, sample: Images) -> _Found | None:
    assert isinstance(index.model.encoder, Joined)
    ensemble = index.model.encoder.ensemble
    bundle, folds = index.model.with_encoder(ensemble, ensemble.spec), _folds(labelled)

    def read(images: Images) -> Iterator[tuple[str, Tensor]]:
        return patches_of(bundle, images, index.store)

    usual, teachers = [*islice(sample, _LEAST_SAMPLE)], _teachers(labelled)
    every = {**sample, **labelled.images}
    patches = dict(read({name: every[name] for name in (*usual, *teachers)}))
    usual, teachers = ([name for name in own if name in patches] for own in (usual, teachers))
    if not (usual and teachers):
        return None
    centre, whitening = whitening_of([*patches.values()])
    # The last subset, of all the teachers, is the model's.
    subsets = torch.tensor([folds[name] for name in teachers]) != torch.arange(FOLDS + 1)[:, None]
    whitened = torch.stack([(patches[name] - centre) @ whitening for name in teachers])
    has = memberships(labelled.classes_of(teachers))
    directions = class_directions(whitened, has, subsets) @ whitening.T
    by_fold = Patterns.of(centre, directions.flatten(0, 1).T)

    def strengths(own: Tensor) -> Tensor:
        return in_best_patches(by_fold(own[None])).view(FOLDS + 1, -1)

    found = {name: strengths(own) for name, own in patches.items()}
    levels = torch.stack([found[name] for name in usual]).median(dim=0).values

    def held_out(names: list[str]) -> Tensor:
        rows = [(found[name] - levels + levels[-1])[folds.get(name, FOLDS)] for name in names]
        return torch.stack(rows)

    spaces = index.model.encoder.voting_widths
    departure, kept = _departure(held_out(teachers), has)
    places = {name: row for row, name in enumerate(known.names)}
    others = known.features[[places[name] for name in teachers]].split(spaces, dim=1)
    if not _is_worth_it(departure(held_out(teachers)[:, kept]), others, labelled.only(teachers)):
        return None
    for name, own in read({n: every[n] for n in (*labelled.images, *sample) if n not in found}):
        found[name] = strengths(own)
    names = [name for name in every if name in found]
    patterns = Patterns.of(centre, directions[-1, kept].T, from_labels=True)
    return _Found(patterns, departure, Features(names, held_out(names)[:, kept]))


def _departure(strengths: Tensor, has: Tensor) -> tuple[Departure, Tensor]:
    """A scale on which a class's images score one and others nil, and the classes that have one."""
    usual = strengths.where(~has, torch.nan).nanmedian(dim=0).values.nan_to_num()
    gaps = (strengths - usual).where(has, torch.nan).nanmean(dim=0)
    kept = gaps >= min(gaps.max(), _LEAST_GAP * gaps.max())
    departure = Departure(int(kept.sum()))
    departure.load_state_dict({"centre": usual[kept], "usual": gaps[kept].mean().clamp(min=1e-6)})
    return departure, kept


def _folds(labelled: Labelled) -> dict[str, int]:
    """Each class's images are dealt out in turn, and related ones together."""
    names = sorted(labelled.images, key=labelled.labels.__getitem__)
    return dict(
        zip(names, (numbered(labelled.related(names) or names) % FOLDS).tolist(), strict=True)
    )


def _teachers(labelled: Labelled) -> list[str]:
    """The first few images of each class, and of those that have none."""
    by_class = dict[str, list[str]]()
    for name, classes in zip(labelled.images, labelled.classes_of(labelled.images), strict=True):
        for own in classes or ("",):
            by_class.setdefault(own, []).append(name)
    return list(dict.fromkeys(name for own in by_class.values() for name in own[:_TEACHERS]))


def _is_worth_it(strengths: Tensor, spaces: tuple[Tensor, ...], labelled: Labelled) -> bool:
    """A tie is not enough: patterns from the whole collection give fewer false alarms."""
    labels = [own or ("",) for own in labelled.classes_of(labelled.images)]
    groups = labelled.related(labelled.images)
    noise = torch.randn(len(labels), 64, generator=torch.Generator().manual_seed(0))
    ours, chance, *theirs = (
        max(score(space, labels, groups) or 0 for score in (retrieval_map, regression_map))
        for space in (strengths, noise, *spaces)
    )
    return ours >= max(max(theirs) + _MARGIN, chance + _ABOVE_CHANCE * (1 - chance))
