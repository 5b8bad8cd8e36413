"""Masked Autoencoders (He et al. 2022, arXiv 2111.06377).

The encoder sees a quarter of the patches, and a light decoder paints the rest.

Departure: the encoder learns its position embeddings, as our ViT always does; only the decoder's
are fixed sines and cosines.
"""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.augment.masks import kept_count, random_keep
from fewlabel.augment.views import ViewSpec
from fewlabel.errors import InputError
from fewlabel.losses.baselines import reconstruction_loss
from fewlabel.methods.base import Loss, Method, MethodSettings, Setup
from fewlabel.methods.batch import Batch
from fewlabel.models.encoder import Encoder
from fewlabel.models.vit import ViT, patchify
from fewlabel.runtime.config import Fraction
from fewlabel.runtime.hardware import send

_HEAD_WIDTH = 32


class MAESettings(MethodSettings):
    name = "mae"

    mask_ratio: Fraction = 0.75
    decoder_width: PositiveInt = 512
    decoder_depth: PositiveInt = 8
    normalise_patches: bool = True

    def build(self, encoder: Encoder, setup: Setup) -> Method:
        return MAE(self, self.require_vit(encoder), setup)


class MAE(Method):
    encoder: ViT
    positions: Tensor  # [N, decoder width]

    def __init__(self, settings: MAESettings, encoder: ViT, setup: Setup) -> None:
        super().__init__()
        self.settings, self.encoder = settings, encoder
        self.views = [ViewSpec(setup.image_size, setup.augmentation)]
        grid, width = encoder.mask_grid(setup.image_size), settings.decoder_width
        self.kept = kept_count(grid**2, settings.mask_ratio)
        if not 0 < self.kept < grid**2:
            raise InputError(
                f"mae.mask_ratio={settings.mask_ratio} leaves {self.kept} of the {grid**2} patches "
                f"of a {setup.image_size} px image. Set it so that some stay and some go."
            )
        if width % _HEAD_WIDTH:
            raise InputError(f"mae.decoder_width is {width}. Use a multiple of {_HEAD_WIDTH}.")
        sizes = {"width": width, "heads": width // _HEAD_WIDTH, "mlp_width": 4 * width}
        spec = encoder.spec.model_copy(update=sizes | {"layer_scale": False})
        self.narrow = nn.Linear(encoder.width, width)
        self.mask_token = nn.Parameter(torch.empty(width).normal_(std=0.02))
        self.register_buffer("positions", _sine_positions(grid, width), persistent=False)
        self.decoder = nn.Sequential(*(spec.block() for _ in range(settings.decoder_depth)))
        pixels = spec.channels * spec.patch_size**2
        self.paint = nn.Sequential(nn.LayerNorm(width, eps=1e-6), nn.Linear(width, pixels))

    def loss(self, batch: Batch) -> Loss:
        (view,) = batch.views
        order = random_keep(len(view), len(self.positions), 0, batch.generator)
        outputs = view.through(self._by_image, send(order, self.positions.device))
        return Loss(outputs[:, 0].mean(), outputs[:, 1:])

    def _by_image(self, images: Tensor, order: Tensor) -> Tensor:
        """Each image's cost, then its class token."""
        keep, removed = order[:, : self.kept], order[:, self.kept :]
        encoded = self.encoder.tokens(images, keep)
        seen = self.narrow(encoded)
        # Attention ignores order, so the tokens need their positions but not their old places.
        tokens = [
            seen[:, :1],
            seen[:, 1:] + self.positions[keep],
            self.mask_token + self.positions[removed],
        ]
        painted = self.paint(self.decoder(torch.cat(tokens, dim=1))[:, 1 + self.kept :])
        patches = patchify(images, self.encoder.patch_size).take_along_dim(removed[..., None], 1)
        costs = reconstruction_loss(painted, patches, normalise=self.settings.normalise_patches)
        return torch.cat([costs[:, None], encoded[:, 0]], dim=1)

    def describe(self) -> str:
        return f"{self.settings.mask_ratio:.0%} masked"


def _sine_positions(grid: int, width: int) -> Tensor:
    frequencies = 10_000 ** -(torch.arange(width // 4) / (width // 4))
    places = torch.cartesian_prod(torch.arange(grid), torch.arange(grid))  # [N, 2]
    angles = (places[..., None] * frequencies).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)
