"""An encoder for colour pictures, on images that were prepared for another encoder.

It undoes the other's normalisation and applies its own. Of images with more bands than three, it
reads each group of three as a picture. G groups, C bands.
"""

from typing import Literal

import torch
from torch import Tensor, nn

from fewlabel.models.architectures import SavedArchitecture
from fewlabel.models.encoder import Architecture, Encoder, Layer, PixelMaskedEncoder
from fewlabel.models.preprocessing import Preprocessing

_MOST_GROUPS = 4


class RemixedSpec(Architecture):
    kind: Literal["remixed"] = "remixed"
    encoder: SavedArchitecture
    mix: tuple[tuple[float, ...], ...]  # [3 * G, C]
    shift: tuple[float, ...]  # [3 * G]
    last_layers: int = 0  # how many of the encoder's last layers are read; 0 for all

    def build(self) -> "Remixed":
        return Remixed(self, self.encoder.build())


def remixed(
    spec: Architecture,
    encoder: Encoder,
    own: Preprocessing,
    given: Preprocessing,
    last_layers: int = 0,
) -> tuple[RemixedSpec, "Remixed"]:
    """`encoder`, which expects `own`, for images that were prepared as `given`."""
    own = own.model_copy(update={"bands": given.bands})
    (mean, std), (own_mean, own_std) = (torch.tensor(each.statistics) for each in (given, own))
    mix, shift = torch.diag(std / own_std), (mean - own_mean) / own_std
    if encoder.channels != len(mean):
        groups = _band_groups(len(mean))
        mix, shift = groups @ mix, groups @ shift
    described = RemixedSpec.model_validate(
        {"encoder": spec, "mix": mix.tolist(), "shift": shift.tolist(), "last_layers": last_layers}
    )
    return described, Remixed(described, encoder)


def _band_groups(bands: int) -> Tensor:
    """The weights [3 * G, C] that share the bands out, in order, among the groups' channels."""
    channels = 3 * min(_MOST_GROUPS, -(-bands // 3))
    shares = torch.eye(bands).repeat_interleave(channels, dim=0).view(channels, bands, bands)
    # Spectra are listed from blue to red, and a picture's channels from red to blue.
    return shares.mean(dim=1).view(-1, 3, bands).flip(1).flatten(0, 1)


class Remixed(PixelMaskedEncoder):
    def __init__(self, spec: RemixedSpec, encoder: Encoder) -> None:
        super().__init__()
        self.spec, self.encoder = spec, encoder
        self.mix = nn.Buffer(torch.tensor(spec.mix)[..., None, None], persistent=False)
        self.shift = nn.Buffer(torch.tensor(spec.shift), persistent=False)
        self.groups = len(spec.mix) // encoder.channels
        self.channels, self.patch_size = len(spec.mix[0]), encoder.patch_size
        self.width, self.has_one_size = encoder.width, encoder.has_one_size

    def features(self, images: Tensor) -> Tensor:
        return self._by_image(self.encoder(self._pictures(images))).mean(dim=1)

    @property
    def layers(self) -> list[Layer]:
        """Of several groups, only the means, each group's beside the others'."""
        layers = self.encoder.layers[-self.spec.last_layers :]
        if self.groups == 1:
            return layers
        return [each for each in layers if each.mean and not each.deviation]

    def forward_intermediates(self, images: Tensor) -> tuple[Tensor, dict[Layer, Tensor]]:
        output, found = self.encoder.forward_intermediates(self._pictures(images))
        found = {layer: self._by_image(found[layer]).flatten(1) for layer in self.layers}
        return self._by_image(output).mean(dim=1), found

    def _pictures(self, images: Tensor) -> Tensor:
        mixed = nn.functional.conv2d(images, self.mix, self.shift)
        return mixed.reshape(-1, self.encoder.channels, *images.shape[2:])

    def _by_image(self, features: Tensor) -> Tensor:
        return features.reshape(-1, self.groups, features.shape[1])

    def stages(self) -> list[list[nn.Parameter]]:
        return self.encoder.stages()

    def drop_paths(self, rate: float) -> None:
        self.encoder.drop_paths(rate)

    def in_int8(self, pictures: Tensor) -> "Remixed | None":
        quick = self.encoder.in_int8(self._pictures(pictures))
        return Remixed(self.spec, quick) if quick else None

    def at_fixed_size(self, height: int, width: int | None = None) -> "Remixed":
        return Remixed(self.spec, self.encoder.at_fixed_size(height, width)).eval()

    def require_size(self, size: int, *, option: str = "--image-size") -> None:
        self.encoder.require_size(size, option=option)
