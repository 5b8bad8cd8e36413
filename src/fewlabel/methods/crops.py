"""The views that most methods share: two large ones, and perhaps several small ones."""

from pydantic import NonNegativeInt, PositiveInt

from fewlabel.augment.views import ViewSpec
from fewlabel.errors import InputError
from fewlabel.methods.base import MethodSettings, Setup
from fewlabel.models.encoder import Encoder
from fewlabel.runtime.config import AreaRange, Fraction


class TwoViewSettings(MethodSettings):
    second_view_blur: Fraction = 0.1
    second_view_solarize: Fraction = 0.2

    def large_views(self, setup: Setup) -> list[ViewSpec]:
        second = setup.augmentation.model_copy(
            update={"blur": self.second_view_blur, "solarize": self.second_view_solarize}
        )
        return [ViewSpec(setup.image_size, each) for each in (setup.augmentation, second)]


class MultiCropSettings(TwoViewSettings):
    small_views: NonNegativeInt = 0
    small_size: PositiveInt | None = None
    small_area: AreaRange = (0.05, 0.14)

    def all_views(self, encoder: Encoder, setup: Setup) -> list[ViewSpec]:
        views = self.large_views(setup)
        if self.small_views:
            size = small_size(self.small_size, encoder, setup, option=f"{self.name}.small_size")
            augmentation = setup.augmentation.model_copy(update={"crop_area": self.small_area})
            views.append(ViewSpec(size, augmentation, self.small_views))
        return views


def small_size(stated: int | None, encoder: Encoder, setup: Setup, *, option: str) -> int:
    """The side of a small view: unless stated, 96/224 of the image, in whole patches."""
    patch = encoder.patch_size
    size = stated or max(1, round(setup.image_size * 96 / 224 / patch)) * patch
    if size > setup.image_size:
        raise InputError(
            f"{option}={size} is larger than the image size, {setup.image_size}. Lower it, or "
            f"let it follow the image with --set {option}=none."
        )
    encoder.require_size(size, option=option)
    return size
