"""What stands out in a collection: near duplicates, outliers, and labels that look wrong."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from fewlabel.classify.neighbours import nearest
from fewlabel.losses.numerics import unit

THUMBNAIL = 32
_FREQUENCIES = 16
_SAME_DETAIL = 0.95  # the correlation that resizing and JPEG leave, and other scenes do not reach
_FLAT = 1e-3
_BLOCK = 256  # rows that are searched for at once
_MOST_NEIGHBOURS = 16  # near copies of one picture, after which more add nothing to a search
_NEIGHBOURS = 10
_OUTLIER_DEVIATIONS = 4.0
_CLEAR_MAJORITY, _LONELY = 0.75, 0.1  # shares of the neighbours: in another class, and in its own


def detail(thumbnails: Tensor) -> Tensor:
    """Of `thumbnails` [B, C, S, S], unit vectors that only copies share; zeros for a flat image.

    These are the cosine transform's coefficients, each times its frequency. Unweighted, the few
    slowest would dominate, and any two pictures with a bright sky would match.
    """
    waves = torch.arange(_FREQUENCIES)
    basis = torch.cos(torch.pi * waves[:, None] * (torch.arange(THUMBNAIL) + 0.5) / THUMBNAIL)
    spectrum = basis @ thumbnails.mean(dim=1) @ basis.T / THUMBNAIL**2
    weighted = (spectrum * torch.hypot(waves[:, None].float(), waves.float())).flatten(1)
    return unit(weighted) * (weighted.norm(dim=1, keepdim=True) > _FLAT)


def appearance(thumbnails: Tensor) -> Tensor:
    """Each channel's level, contrast and roughness: what stands in for a model's features."""
    spreads = [thumbnails, thumbnails.diff(dim=2), thumbnails.diff(dim=3)]
    logs = [(each.std(dim=(2, 3)) + 0.02).log() for each in spreads]
    return torch.cat([thumbnails.mean(dim=(2, 3)), *logs], dim=1)


def near_copies(details: Tensor) -> list[list[int]]:
    """Groups of rows that show the same picture.

    Each block of rows is looked for in itself and among the earlier ones. A row that already has
    many near copies is left out of later searches, so thousands of copies take linear time.
    """
    pairs = [torch.empty(2, 0, dtype=torch.int64)]

    def link(rows: Tensor, others: Tensor, their_details: Tensor) -> Tensor:
        """How many near copies each of `rows` has among `others`, up to `_MOST_NEIGHBOURS`."""
        if not len(rows) or not len(others):
            return torch.zeros(len(rows))
        similarities, places = nearest(their_details, details[rows], k=_MOST_NEIGHBOURS)
        alike = similarities > _SAME_DETAIL
        own, rank = alike.nonzero().T
        pairs.append(torch.stack([rows[own], others[places[own, rank]]]))
        return alike.sum(dim=1)

    earlier, earlier_details = torch.empty(0, dtype=torch.int64), torch.empty_like(details)
    for rows in details.any(dim=1).nonzero()[:, 0].split(_BLOCK):  # flat images match nothing
        link(rows, rows, details[rows])
        count = len(earlier)
        kept = rows[link(rows, earlier, earlier_details[:count]) < _MOST_NEIGHBOURS]
        earlier = torch.cat([earlier, kept])
        earlier_details[count : len(earlier)] = details[kept]
    edges = torch.cat(pairs, dim=1).numpy()
    graph = coo_array((torch.ones(edges.shape[1]).numpy(), tuple(edges)), shape=(len(details),) * 2)
    groups = defaultdict(list)
    for row, group in enumerate(connected_components(graph, directed=False)[1].tolist()):
        groups[group].append(row)
    return [group for group in groups.values() if len(group) > 1]


def on_a_sphere(appearances: Tensor) -> Tensor:
    """Vectors whose cosines fall with the distance between standardised `appearances`."""
    scaled = (appearances - appearances.mean(dim=0)) / (appearances.std(0, correction=0) + 1e-2)
    height = 4 * appearances.shape[1] ** 0.5
    return unit(torch.cat([scaled, scaled.new_full((len(scaled), 1), height)], dim=1))


def outliers(vectors: Tensor) -> list[int]:
    """The rows that lie unusually far from their neighbours, the farthest first."""
    if len(vectors) <= _NEIGHBOURS:
        return []
    # On a logarithmic scale, sparse and dense kinds of image spread alike.
    distances = (1 - nearest(vectors, k=_NEIGHBOURS)[0].mean(dim=1)).clamp(min=1e-6).log()
    usual = distances.median()
    deviation = 1.4826 * (distances[distances >= usual] - usual).median()  # as a normal's
    far = distances > usual + (_OUTLIER_DEVIATIONS * deviation).clamp(min=0.2)
    return [row for row in distances.argsort(descending=True).tolist() if far[row]]


def doubtful_labels(vectors: Tensor, labels: Sequence[str]) -> list[tuple[int, str]] | None:
    """Rows whose neighbours agree on another class, with that class; the clearest first.

    None if neighbours say too little about these classes to judge by.
    """
    counts = Counter(labels)
    k = min(_NEIGHBOURS, statistics.median_low(counts.values()) - 1)
    if k < 3:
        return None
    votes = [Counter(labels[row] for row in rows) for rows in nearest(vectors, k=k)[1].tolist()]
    agreement = statistics.fmean(
        v.most_common(1)[0][0] == own for v, own in zip(votes, labels, strict=True)
    )
    if agreement < (1 + 1 / len(counts)) / 2:  # halfway from chance to perfect
        return None

    def found() -> Iterator[tuple[int, int, str]]:
        for row, (vote, own) in enumerate(zip(votes, labels, strict=True)):
            other, count = vote.most_common(1)[0]
            # A class too small to fill a neighbourhood is always outvoted.
            if count >= _CLEAR_MAJORITY * k and vote[own] <= _LONELY * k and counts[own] > k / 2:
                yield vote[own] - count, row, other

    return [(row, other) for _, row, other in sorted(found())]
