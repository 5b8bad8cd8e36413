"""The encoders that a run starts from, and the image sizes that suit them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from fewlabel.data.images.bands import Bands
from fewlabel.data.images.origins import Images
from fewlabel.data.images.survey import Survey, survey
from fewlabel.data.scenes.grid import tiling_of
from fewlabel.data.scenes.tiling import Tiling
from fewlabel.errors import InputError
from fewlabel.features.extract import seconds_per_image
from fewlabel.features.store import FeatureStore
from fewlabel.models.adapted import Adapted, AdaptedSpec
from fewlabel.models.architectures import named_spec
from fewlabel.models.bundle import Bundle, load_bundle
from fewlabel.models.encoder import PATCH_LAYERS, Architecture
from fewlabel.models.joined import Ensemble, Joined, Member, shape_in_patches
from fewlabel.models.layout import layout_width
from fewlabel.models.remixed import remixed
from fewlabel.models.spectrum import SpectrumSpec
from fewlabel.options.learning import COMPANION, DEFAULT_START, LARGER_ENCODER
from fewlabel.recipes.build import random_start
from fewlabel.recipes.settings import RunSettings
from fewlabel.recipes.sizes import adapting_ladder, scratch_ladder, size_ladder
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.progress import say
from fewlabel.storage.record import read_record

_TRIAL_SIZE = 112  # px, at most
_LARGER_LAYERS = 6  # of the larger encoder: its last two depths. All would crowd out images.


@dataclass(frozen=True)
class Backbones:
    """A copy of the first may be adapted. The others take the images as it does."""

    pretrained: Bundle | None  # None for random weights
    others: Sequence[Member]
    architecture: str  # of the random weights
    seed: int
    bands: Bands
    tiling: Tiling | None
    survey: Survey  # of the images, as these encoders read them
    sizes: list[int]  # that suit them and the images, smallest first; or the user's
    adapting_sizes: list[int]  # likewise for an index's copy of pretrained weights; or else none
    is_size_stated: bool
    patch_size: int  # that every size is a multiple of
    pattern_patch_size: int  # of the first one's patches, for patterns; 0 if it gives none
    aspect: float  # the height over the width at which an index sees the images
    whitened: Bundle | None  # an earlier fit's model, if it is to be used as it is
    whole: bool  # whether they see the whole of each image, as in an index, or the papers' crop
    has_larger_encoder: bool = False
    _timings: dict[Hardware, float] = field(default_factory=dict, init=False)

    def first(self, image_size: int) -> Bundle:
        """What a tuning starts from. Of an earlier fit's model, that is any adapted encoder."""
        start = self.pretrained or random_start(
            self.architecture, image_size=image_size, seed=self.seed, bands=self.bands
        )
        return self._for_images(start.plain, image_size)

    def spec_at(self, image_size: int) -> Architecture:
        if self.pretrained:
            return self.pretrained.plain.spec
        return named_spec(self.architecture, image_size=image_size, channels=self.bands.channels)

    @cached_property
    def frozen(self) -> Bundle:
        """All the encoders as one, at the size for trials."""
        size = self.long_edge(self.trial_size)
        return self.ensemble(
            self.pretrained.backbone if self.pretrained else self.first(size), size
        )

    def ensemble(self, first: Bundle, image_size: int) -> Bundle:
        ensemble = Ensemble([(first.spec, first.encoder), *self.others], self.aspect)
        return self._for_images(first, image_size).with_encoder(ensemble, ensemble.spec)

    @property
    def adapted_earlier(self) -> Bundle | None:
        """The adapted encoder of an earlier fit's model, if that is the start."""
        start = self.pretrained
        has_one = start and isinstance(start.encoder, Joined) and start.encoder.adapted
        return start.plain if start and has_one else None

    def beside_frozen(self, learnt: Bundle) -> Adapted:
        """An adapted copy of the first, which sees the images in the shape that the others do."""
        patch = learnt.encoder.patch_size
        shape = shape_in_patches(self.long_edge(learnt.image_size, patch), self.aspect, patch)
        described = {"encoder": learnt.spec, "image_size": learnt.image_size, "shape": shape}
        return Adapted(AdaptedSpec.model_validate(described), learnt.encoder)

    def with_larger_encoder(self) -> "Backbones":
        say(f"Loading {LARGER_ENCODER}, since the budget allows it.")
        first, larger = self.first(self.trial_size), load_bundle(LARGER_ENCODER)
        member = _for_images_of(first, larger, last_layers=_LARGER_LAYERS)
        member[1].to(next(first.encoder.parameters()).device)  # timing the others has moved them
        return replace(self, others=[*self.others, member], has_larger_encoder=True)

    def seconds_per_pixel(self, store: FeatureStore) -> float:
        """How long the frozen encoders take to read an image, for each pixel. It is timed once."""
        if (hardware := store.hardware_for(self.frozen)) not in self._timings:
            self._timings[hardware] = seconds_per_image(self.frozen, hardware) / self.trial_size**2
        return self._timings[hardware]

    @property
    def trial_size(self) -> int:
        return max((size for size in self.sizes if size <= _TRIAL_SIZE), default=self.sizes[0])

    @property
    def width(self) -> int:
        """Of all the layers that are read of one image."""
        assert isinstance(self.frozen.encoder, Ensemble)
        layers = sum(map(sum, self.frozen.encoder.layer_widths(self.frozen.image_size).encoders))
        first = self.frozen.encoder.networks[0]
        return layers + first.gives_patches * layout_width(PATCH_LAYERS * first.width)

    def long_edge(self, size: int, patch_size: int | None = None) -> int:
        """Of an image in its own shape with as many pixels as a square of this `size`."""
        longer, patch = (
            size * max(self.aspect, 1 / self.aspect) ** 0.5,
            patch_size or self.patch_size,
        )
        return size if self.is_size_stated else round(longer / patch) * patch

    def _for_images(self, bundle: Bundle, image_size: int) -> Bundle:
        sized = replace(bundle.at_size(image_size), tiling=self.tiling)
        return sized.framed(whole=True) if self.whole else sized


def load_backbones(settings: RunSettings, images: Images, bands: Bands) -> Backbones:
    """The start, set up for these images' `bands`, and for an index the encoders that join it."""
    recipe, others = settings.recipe, list[Member]()
    pretrained = whitened = None
    if settings.init:
        unused = ", in place of the architecture in the recipe"
        say(f"Loading {settings.init}{unused if 'architecture' in settings.stated else ''}.")
        loaded = load_bundle(settings.init)
        pretrained = loaded.for_bands(bands, images, settings.stack)
        bands = pretrained.bands
        if settings.makes_index:
            others = _load_others(settings, loaded, pretrained)
            is_unchanged = pretrained is loaded and recipe.image_size in (None, loaded.image_size)
            if (
                isinstance(loaded.encoder, Joined)
                and not loaded.encoder.learnt_from_labels
                and is_unchanged
                and not (settings.length.trains or settings.further_inits)
            ):
                whitened = loaded
    found = survey(images, bands)
    start = pretrained or random_start(recipe.architecture, image_size=1, seed=0)
    start = start.backbone if settings.makes_index else start.plain
    first = start.encoder
    encoders = [first, *(encoder for _, encoder in others)]
    patch = math.lcm(*(each.patch_size for each in encoders))
    # A network that only gives its output may have been traced for squares alone.
    takes_any_shape = first.layers and not any(each.has_one_size for each in encoders)
    if recipe.image_size:
        for each in encoders:
            each.require_size(recipe.image_size)
        sizes = [recipe.image_size]
    elif pretrained:
        ladder = size_ladder(start, found.short_edge)
        sizes = sorted({max(1, round(size / patch)) * patch for size in ladder})
    else:
        sizes = scratch_ladder(first.patch_size, found.short_edge)
    adapting_sizes = sizes if recipe.image_size else adapting_ladder(start)
    return Backbones(
        pretrained,
        others,
        recipe.architecture,
        settings.seed,
        bands,
        tiling_of(images),
        found,
        sizes,
        adapting_sizes if pretrained and settings.makes_index else [],
        is_size_stated=bool(recipe.image_size),
        patch_size=patch,
        pattern_patch_size=first.patch_size if first.gives_patches else 0,
        aspect=found.aspect if settings.makes_index and takes_any_shape else 1.0,
        whitened=whitened and replace(whitened, classifier=None, tiling=tiling_of(images)),
        whole=settings.makes_index,
    )


def _load_others(settings: RunSettings, loaded: Bundle, first: Bundle) -> list[Member]:
    """The encoders that join `first`, which is `loaded` as it reads these images' bands."""
    # An encoder whose first layer was adapted to many bands also reads them three at a time,
    # and their plain statistics join it.
    has_more_bands = first.encoder.channels > 3 == loaded.encoder.channels
    bundles = [loaded] if has_more_bands else []
    for name in settings.further_inits:
        say(f"Loading {name}.")
        bundles.append(load_bundle(name))
    if _takes_companion(settings) and first.encoder.channels <= 3 and not first.members:
        bundles.append(_load_companion())
    others = [
        *first.encoder.members[1:],
        *(_for_images_of(first, each.backbone) for each in bundles),
    ]
    spectrum = SpectrumSpec(channels=first.encoder.channels)
    return [*others, (spectrum, spectrum.build())] if has_more_bands else others


def _takes_companion(settings: RunSettings) -> bool:
    """The default backbone does, and so does an encoder that `pretrain` made of it."""
    if settings.is_default_init or settings.further_inits:
        return settings.is_default_init
    record = read_record(Path(str(settings.init)).expanduser())
    made_from = record.options.get("--init") if record and record.command == "pretrain" else None
    return made_from == DEFAULT_START


def _load_companion() -> Bundle:
    say(f"Loading {COMPANION}.")
    try:
        return load_bundle(COMPANION)
    except InputError as error:
        raise InputError(
            f"The second default encoder, {COMPANION}, could not be loaded. Check the "
            f"network, or do without it by giving --init {DEFAULT_START}."
        ) from error


def _for_images_of(first: Bundle, other: Bundle, last_layers: int = 0) -> Member:
    if other.encoder.takes_embeddings or other.encoder.channels not in (3, first.encoder.channels):
        raise InputError("One --init was made for other inputs than these images. Leave it out.")
    return remixed(other.spec, other.encoder, other.preprocessing, first.preprocessing, last_layers)
