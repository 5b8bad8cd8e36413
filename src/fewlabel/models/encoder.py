"""The interface of every backbone. Code outside `models` never asks which kind it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fewlabel.errors import InputError, first_line
from fewlabel.runtime.config import Settings
from fewlabel.runtime.progress import say

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Layer:
    """A place inside an encoder where one pooled vector is read for each image."""

    depth: int  # blocks before it, or a convnet's stages
    mean: bool  # of all the tokens; otherwise the class token
    deviation: bool = False  # among the patches' tokens, in place of their mean


# Not pooled: [B, N, D], each patch's layer-normed tokens at `PATCH_LAYERS` depths, side by side.
PATCHES = Layer(depth=-1, mean=False)
PATCH_LAYERS = 3  # the earliest of those that are read; later ones know objects more than surfaces
LAST_PATCHES = Layer(depth=-2, mean=False)  # the same, at the last depth alone


def spread_layers(blocks: int) -> list[Layer]:
    """Up to five layers of a transformer, from a third of its depth to the end."""
    depths = {max(1, round(blocks * sixths / 6)) for sixths in range(2, 7)}
    return [Layer(depth, mean=True) for depth in sorted(depths)]


def last_stages(stages: int) -> list[Layer]:
    """The last four layers of a network that works in stages, as a convnet does."""
    return [Layer(depth, mean=True) for depth in range(1, stages + 1)][-4:]


def normed_tokens(tokens: Tensor) -> Tensor:
    """`tokens` [B, N, D], each layer-normed so that none outweighs the rest."""
    return nn.functional.layer_norm(tokens.float(), tokens.shape[-1:])


def mean_cell(maps: Tensor) -> Tensor:
    """The spatial mean [B, C] of feature `maps` [B, C, H, W]."""
    return maps.float().mean(dim=(2, 3))


def band_shares(channels: int) -> Tensor:
    """The weights [3, channels] that share bands out, in order, among red, green and blue."""
    return torch.eye(channels).repeat_interleave(3, dim=0).view(3, channels, channels).mean(dim=1)


@dataclass(frozen=True)
class TimmModel:
    """What `timm.create_model` needs to rebuild an encoder."""

    name: str
    arguments: dict[str, Any]
    weights: Weights


class Architecture(Settings, ABC):
    """An encoder's description without its weights. It is saved in model.json."""

    @abstractmethod
    def build(self) -> "Encoder":
        """A network with random weights."""


def _call(block: nn.Module, inputs: Tensor, **options: bool) -> Tensor:
    return block(inputs, **options)


@cache
def _compiled_call() -> Callable[..., Tensor]:
    # One variant for each size of view, with and without gradient, frozen or not, last or not.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    # Otherwise a fault in compiling the backward pass would come too late to go on without.
    if hasattr(torch._functorch.config, "force_non_lazy_backward_lowering"):
        torch._functorch.config.force_non_lazy_backward_lowering = True
    return torch.compile(_call, dynamic=False)


class Encoder(nn.Module, ABC):
    """Maps normalised images [B, C, H, W] to features [B, D]."""

    width: int
    channels: int
    patch_size: int  # image sizes are multiples of this; 1 for a convnet
    finetuning_rate, finetuning_layer_decay = 1e-3, 1.0  # the defaults for tuning on labels
    takes_embeddings = False  # in place of images
    gives_patches = False  # whether `forward_intermediates` has `PATCHES`
    pattern_count = 0  # of its last features, that are the strengths of small patterns
    learnt_from_labels = False  # whether labels picked its patterns, which then flatter them
    has_one_size = False  # whether it resizes images of any other, so that those save no time
    _recomputes = _compiles = False

    @abstractmethod
    def forward(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        """Encode, seeing only the cells `keep` [B, n] (row-major) of the mask grid, if given."""

    @abstractmethod
    def mask_grid(self, image_size: int) -> int:
        """How many cells the mask grid of a square image has along a side."""

    @abstractmethod
    def stages(self) -> list[list[nn.Parameter]]:
        """Parameters from the input on: the stem, then each block."""

    @property
    def layers(self) -> list[Layer]:
        """The layers whose features are stored beside the output, for `fit` to learn from."""
        return []

    def forward_intermediates(self, images: Tensor) -> tuple[Tensor, dict[Layer, Tensor]]:
        """The output [B, D] and each of `layers`, whose widths may differ, from one pass."""
        return self(images), {}

    def patches(self, images: Tensor) -> Tensor:
        """`PATCHES` alone, which may need only the first blocks."""
        return self.forward_intermediates(images)[1][PATCHES]

    def with_patterns(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and how far each patch [B, rows, columns, K] stands out in any patterns."""
        return self(images), None

    @property
    def members(self) -> list[tuple[Architecture, "Encoder"]]:
        """The encoders that this one joins, if any. All take the same images."""
        return []

    @property
    def voting_widths(self) -> list[int]:
        """The parts of the output, side by side, that a classifier weighs by the labels."""
        return [self.width]

    @property
    def adapted_columns(self) -> list[int]:
        """The columns of the output that come from a network trained on the collection."""
        return []

    def heat_layers(self) -> list[nn.Module]:
        """The modules, in order, whose outputs may show where in an image the answer came from."""
        return [module for module in self.modules() if not any(module.children())]

    def shape(self, image_size: int) -> tuple[int, int]:
        """The height and width at which it sees an image. The longer is `image_size`."""
        return image_size, image_size

    def in_int8(self, pictures: Tensor) -> "Encoder | None":
        """A copy that computes in 8-bit integers, within the ranges that `pictures` reach.

        None for a kind that cannot.
        """
        return None

    def at_fixed_size(self, height: int, width: int | None = None) -> "Encoder":
        """An encoder that gives the same features at this size, and resizes no weights to do so."""
        return self

    def to_timm(self, image_size: int) -> TimmModel:
        raise InputError("timm does not have this model's architecture. Use --format onnx.")

    def drop_paths(self, rate: float) -> None:
        """Stochastic depth: in training, skip branches with a chance that rises to `rate`."""
        raise InputError("--drop-path needs residual blocks, and this model has none. Drop it.")

    def checkpoint_activations(self) -> None:
        """Keep only each block's input for the backward pass, and compute the rest again."""
        self._recomputes = True

    def compile_blocks(self) -> None:
        """Use torch.compile in training. Blocks of one shape share their compiled code."""
        self._compiles = True

    def _run(self, block: nn.Module, inputs: Tensor, **options: Any) -> Tensor:
        call = self._call_compiled if self._compiles and self.training else _call
        if self._recomputes and torch.is_grad_enabled():
            return checkpoint(call, block, inputs, use_reentrant=False, **options)
        return call(block, inputs, **options)

    def _call_compiled(self, block: nn.Module, inputs: Tensor, **options: Any) -> Tensor:
        try:
            return _compiled_call()(block, inputs, **options)
        except torch._dynamo.exc.TorchDynamoException as error:
            say(f"Going on without torch.compile, which failed: {first_line(error)}")
            self._compiles = False
            return block(inputs, **options)

    def require_size(self, size: int, *, option: str = "--image-size") -> None:
        """Refuse an image size that this encoder cannot take."""
        patch = self.patch_size
        if size < patch or size % patch:
            below = max(size // patch, 1) * patch
            raise InputError(
                f"{option} is {size}, but this encoder needs a multiple of its patch size, "
                f"{patch}. Use {below} or {below + patch}."
            )

    @torch.no_grad()
    def _try_size(self, size: int, *, option: str) -> None:
        """`require_size` for a network that tells its limits only by failing."""
        Encoder.require_size(self, size, option=option)
        was_training, like = self.training, next(self.parameters(), torch.empty(0))
        try:
            self.eval()(like.new_zeros(1, self.channels, size, size))
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"This backbone cannot take images of {size} px ({first_line(error)}). "
                f"Set {option} to a larger size, such as 224."
            ) from error
        finally:
            self.train(was_training)

    def freeze(self, fraction: float) -> None:
        """Stop training the stem and this share of the blocks; 0 trains everything.

        A stem for other channels than three goes on learning: no public weights were made for it.
        """
        if fraction:
            stages = self.stages()
            for stage in stages[self.channels != 3 : 1 + round(fraction * (len(stages) - 1))]:
                for parameter in stage:
                    parameter.requires_grad_(False)

    def freeze_before_last_block(self) -> None:
        stages = self.stages()
        # Some of timm's models list their final norm as a stage of its own.
        last = max(depth for depth, stage in enumerate(stages) if any(p.ndim > 1 for p in stage))
        for stage in stages[:last]:
            for parameter in stage:
                parameter.requires_grad_(False)


class PixelMaskedEncoder(Encoder):
    """A backbone that cannot drop patches: masked cells take the mean colour instead."""

    patch_size = 1
    _GRID = 8

    @abstractmethod
    def features(self, images: Tensor) -> Tensor: ...

    def mask_grid(self, image_size: int) -> int:
        return self._GRID

    def forward(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        if keep is not None:
            visible = images.new_zeros(len(images), self._GRID**2).scatter_(1, keep, 1.0)
            grid = visible.view(-1, 1, self._GRID, self._GRID)
            images = images * nn.functional.interpolate(grid, size=images.shape[-2:])
        return self.features(images.contiguous(memory_format=torch.channels_last))
