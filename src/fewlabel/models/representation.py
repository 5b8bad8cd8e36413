"""The map from the encoders' pooled layers, and any adapted output, to an image's features.

B images, T numbers in all the pooled layers.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from fewlabel.losses.numerics import full_precision, unit
from fewlabel.runtime.config import Settings

_HEAD_SHARE = 1 / 6  # of the similarity between two images, for each head
# The adapted output's weight when it is appended to the whitened features, and to the layout.
_BESIDE_WHITENED, _BESIDE_LAYOUT = 1.0, 0.5


class Projection(nn.Module):
    """Centres vectors, maps them linearly, and scales them to length one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(inputs))
        self.matrix = nn.Buffer(torch.zeros(inputs, outputs))

    @classmethod
    def of(cls, centre: Tensor, matrix: Tensor) -> "Projection":
        projection = cls(*matrix.shape)
        projection.load_state_dict({"centre": centre, "matrix": matrix})
        return projection

    def forward(self, vectors: Tensor) -> Tensor:
        return unit((vectors - self.centre) @ self.matrix)


class Departure(nn.Module):
    """How vectors differ from the usual one. The result is under one long, and longer for more."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.centre, self.usual = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(()))

    @classmethod
    def of(cls, vectors: Tensor) -> "Departure":
        departure = cls(vectors.shape[1])
        departure.centre.copy_(vectors.median(dim=0).values)
        departure.usual.copy_((vectors - departure.centre).norm(dim=1).median().clamp(min=1e-6))
        return departure

    def forward(self, vectors: Tensor) -> Tensor:
        centred = vectors - self.centre
        return centred / (centred.square().sum(dim=-1, keepdim=True) + self.usual**2).sqrt()

    def excess(self, vectors: Tensor) -> Tensor:
        """How far each number is above the usual one, in usual lengths."""
        return (vectors - self.centre).clamp(min=0) / self.usual


class Head(nn.Module):
    """A hidden layer on the whitened features. Only models of format 4 have any."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.layer, self.centre = nn.Linear(inputs, width), nn.Buffer(torch.zeros(width))

    def forward(self, whitened: Tensor) -> Tensor:
        return unit(F.gelu(self.layer(whitened)) - self.centre)


class Widths(NamedTuple):
    """How the T numbers divide. Any that are left at the end are patterns."""

    encoders: list[list[int]]  # of each one's output, and then of its layers
    layout: int = 0


class PooledShape(Settings):
    """One encoder's share of the T numbers: its output, and then each of its layers."""

    output: PositiveInt
    layers: tuple[PositiveInt, ...]
    whitened: PositiveInt  # the directions that are kept of them all

    @property
    def widths(self) -> list[int]:
        return [self.output, *self.layers]


class RepresentationSpec(Settings):
    encoders: tuple[PooledShape, ...]
    whitened: PositiveInt
    layout: tuple[PositiveInt, PositiveInt] | None = None  # its numbers, and the directions kept
    patterns: NonNegativeInt = 0  # the last of the T numbers
    adapted: tuple[PositiveInt, PositiveInt] | None = None  # its output, and the directions kept
    heads: dict[str, PositiveInt] = {}  # noqa: RUF012 (widths by method; pydantic copies defaults)


class Representation(nn.Module):
    """The whitened features, the encoders' outputs, and any layout and patterns, side by side.

    An adapted encoder's output is appended to the whitened features and to the layout. That
    classifies better than making it a part of its own.
    """

    def __init__(self, spec: RepresentationSpec) -> None:
        super().__init__()
        self.spec = spec
        self.summaries = nn.ModuleList(
            Projection(sum(shape.widths), shape.whitened) for shape in spec.encoders
        )
        self.output_centres = nn.Buffer(torch.zeros(sum(each.output for each in spec.encoders)))
        self.layout = Projection(*spec.layout) if spec.layout else None
        self.patterns = Departure(spec.patterns) if spec.patterns else None
        self.adapted = Projection(*spec.adapted) if spec.adapted else None
        joined = sum(shape.whitened for shape in spec.encoders) + spec.encoders[0].output
        self.whitening = Projection(joined, spec.whitened)
        self.heads = nn.ModuleDict(
            {method: Head(spec.whitened, width) for method, width in spec.heads.items()}
        )

    @property
    def widths(self) -> list[int]:
        """Of the parts that the labels weigh: all that was learnt, and then the rest."""
        adapted = self.spec.adapted[1] if self.spec.adapted else 0
        learnt = self.spec.whitened + adapted + sum(self.spec.heads.values())
        outputs = [shape.output for shape in self.spec.encoders]
        widths = [
            learnt,
            *outputs,
            self.spec.layout[1] + adapted if self.spec.layout else 0,
            self.spec.patterns,
        ]
        return [width for width in widths if width]

    @property
    def adapted_columns(self) -> list[int]:
        """The columns of the adapted output: after the whitened features, and after any layout."""
        spec, widths = self.spec, self.widths
        ends = [widths[0], *([sum(widths) - spec.patterns] if spec.layout else [])]
        count = spec.adapted[1] if spec.adapted else 0
        return [column for end in ends for column in range(end - count, end)]

    def outputs(self, pooled: Tensor) -> list[Tensor]:
        """Each encoder's own output, centred and of length one."""
        centres = self.output_centres.split([shape.output for shape in self.spec.encoders])
        return [
            unit(own[..., : centre.shape[0]] - centre)
            for own, centre in zip(self._by_encoder(pooled), centres, strict=True)
        ]

    def summarised(self, pooled: Tensor) -> Tensor:
        """Each encoder's layers, whitened together, and then the first one's output."""
        parts = zip(self.summaries, self._by_encoder(pooled), strict=True)
        return torch.cat([*(summary(own) for summary, own in parts), self.outputs(pooled)[0]], -1)

    def whitened(self, pooled: Tensor) -> Tensor:
        return self.whitening(self.summarised(pooled))

    def for_neighbours(self, pooled: Tensor) -> Tensor:
        """The whitened features and any layout. Images near in both seldom differ in class."""
        layout = [self.layout(self._parts(pooled)[-2])] if self.layout else []
        return torch.cat([self.whitened(pooled), *layout], dim=-1)

    def forward(self, pooled: Tensor, adapted: Tensor | None = None) -> Tensor:
        with full_precision(pooled):  # whitening magnifies rounding
            whitened = self.whitened(pooled)
            learnt = self.adapted(adapted.float()) if self.adapted and adapted is not None else None
            heads = [_HEAD_SHARE**0.5 * head(whitened) for head in self.heads.values()]
            rest = (1 - _HEAD_SHARE * len(heads)) ** 0.5
            parts = [
                _beside(rest * whitened, learnt, _BESIDE_WHITENED),
                *heads,
                *self.outputs(pooled),
            ]
            *_, layout, patterns = self._parts(pooled)
            if self.layout:
                parts.append(_beside(self.layout(layout), learnt, _BESIDE_LAYOUT))
            if self.patterns:
                parts.append(self.patterns(patterns))
            return torch.cat(parts, dim=-1)

    def _by_encoder(self, pooled: Tensor) -> tuple[Tensor, ...]:
        return self._parts(pooled)[:-2]

    def _parts(self, pooled: Tensor) -> tuple[Tensor, ...]:
        """Each encoder's numbers, then the layout's, and then the patterns'."""
        widths = [sum(shape.widths) for shape in self.spec.encoders]
        layout = self.spec.layout[0] if self.spec.layout else 0
        return pooled.split([*widths, layout, self.spec.patterns], dim=-1)


def _beside(vectors: Tensor, others: Tensor | None, length: float) -> Tensor:
    """Unit vectors, and then any `others` at this relative `length`, of length one together."""
    if others is None:
        return vectors
    return torch.cat([vectors, length * others], dim=-1) / (1 + length**2) ** 0.5
