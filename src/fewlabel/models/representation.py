"""What `fit` learns on frozen encoders: the map from their pooled layers to an image's features.

B images, T numbers in all the pooled layers.
"""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.losses.numerics import full_precision, unit
from fewlabel.runtime.config import Settings

_HEAD_SHARE = 1 / 6  # of the similarity between two images, for each head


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


class Head(nn.Module):
    """The hidden layer that MSN or NNCLR learnt on whitened features."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.layer, self.centre = nn.Linear(inputs, width), nn.Buffer(torch.zeros(width))

    def forward(self, whitened: Tensor) -> Tensor:
        return unit(F.gelu(self.layer(whitened)) - self.centre)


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
    heads: dict[str, PositiveInt] = {}  # noqa: RUF012 (widths by method; pydantic copies defaults)


class Summary(nn.Module):
    """One encoder's layers, whitened together, beside its plain output."""

    def __init__(self, shape: PooledShape) -> None:
        super().__init__()
        self.layers = Projection(sum(shape.widths), shape.whitened)
        self.output_centre = nn.Buffer(torch.zeros(shape.output))

    def output(self, pooled: Tensor) -> Tensor:
        return unit(pooled[..., : self.output_centre.shape[0]] - self.output_centre)

    def forward(self, pooled: Tensor) -> Tensor:
        return torch.cat([2**0.5 * self.layers(pooled), self.output(pooled)], dim=-1)


class Representation(nn.Module):
    """The features are the whitened ones, each head's, and each encoder's output, side by side."""

    def __init__(self, spec: RepresentationSpec) -> None:
        super().__init__()
        self.spec = spec
        self.summaries = nn.ModuleList(map(Summary, spec.encoders))
        joined = sum(shape.whitened + shape.output for shape in spec.encoders)
        self.whitening = Projection(joined, spec.whitened)
        self.heads = nn.ModuleDict(
            {method: Head(spec.whitened, width) for method, width in spec.heads.items()}
        )

    @property
    def widths(self) -> list[int]:
        """Of the parts that the labels weigh: all that was learnt, then each encoder's output."""
        learnt = self.spec.whitened + sum(self.spec.heads.values())
        return [learnt, *(shape.output for shape in self.spec.encoders)]

    def with_heads(self, heads: dict[str, Head]) -> "Representation":
        widths = {method: head.layer.out_features for method, head in heads.items()}
        extended = Representation(self.spec.model_copy(update={"heads": widths}))
        extended.summaries, extended.whitening = self.summaries, self.whitening
        extended.heads = nn.ModuleDict(heads)
        return extended

    def summarised(self, pooled: Tensor) -> Tensor:
        """The encoders' summaries side by side. The first encoder counts double."""
        first, *others = (summary(own) for summary, own in self._by_encoder(pooled))
        return torch.cat([2**0.5 * first, *others], dim=-1)

    def whitened(self, pooled: Tensor) -> Tensor:
        return self.whitening(self.summarised(pooled))

    def forward(self, pooled: Tensor) -> Tensor:
        with full_precision(pooled):  # whitening magnifies rounding
            whitened = self.whitened(pooled)
            heads = [_HEAD_SHARE**0.5 * head(whitened) for head in self.heads.values()]
            outputs = [summary.output(own) for summary, own in self._by_encoder(pooled)]
            rest = (1 - _HEAD_SHARE * len(heads)) ** 0.5
            return torch.cat([rest * whitened, *heads, *outputs], dim=-1)

    def _by_encoder(self, pooled: Tensor) -> list[tuple[Summary, Tensor]]:
        parts = pooled.split([sum(shape.widths) for shape in self.spec.encoders], dim=-1)
        return list(zip(self.summaries, parts, strict=True))  # type: ignore[arg-type]
