"""The encoder that a run starts from, and the image sizes that suit it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fewlabel.data.images.bands import Bands
from fewlabel.data.images.origins import are_embeddings
from fewlabel.data.images.survey import Survey, survey
from fewlabel.data.scenes.grid import tiling_of
from fewlabel.data.scenes.tiling import Tiling
from fewlabel.errors import InputError
from fewlabel.models.architectures import named_spec
from fewlabel.models.bundle import Bundle, for_embeddings, load_bundle
from fewlabel.models.encoder import Architecture, Encoder
from fewlabel.models.remixed import remixed
from fewlabel.models.spectrum import SpectrumSpec
from fewlabel.pipeline.inputs import Inputs
from fewlabel.recipes.build import random_start
from fewlabel.recipes.settings import RunSettings
from fewlabel.recipes.sizes import scratch_ladder, size_ladder
from fewlabel.results import EMBEDDING_SIZE
from fewlabel.runtime.progress import say
from fewlabel.storage.record import RunRecord, read_record

Member = tuple[Architecture, Encoder]
_ROW_SECONDS = 1e-5  # to read one of the user's own embeddings


@dataclass(frozen=True)
class Start:
    pretrained: Bundle | None  # None for random weights
    architecture: str  # of the random weights
    seed: int
    bands: Bands
    survey: Survey  # of the images, as it reads them
    ladder: list[int]  # the sizes that suit it and the images, smallest first
    stated_size: int | None
    record: RunRecord | None  # if it is an earlier run
    whole: bool = False  # whether it sees the whole of each image, or the central square
    others: Sequence[Member] = ()  # to be joined to it; they take its images
    tiling: Tiling | None = None

    def at(self, image_size: int) -> Bundle:
        start = self.pretrained or random_start(
            self.architecture, image_size=image_size, seed=self.seed, bands=self.bands
        )
        return replace(start.at_size(image_size).framed(whole=self.whole), tiling=self.tiling)

    def members_at(self, image_size: int) -> list[Bundle]:
        """Itself, and then the others."""
        first = self.at(image_size)
        return [first, *(first.with_encoder(encoder, spec) for spec, encoder in self.others)]

    def spec_at(self, image_size: int) -> Architecture:
        if self.pretrained:
            return self.pretrained.spec
        return named_spec(self.architecture, image_size=image_size, channels=self.bands.channels)

    @property
    def sizes(self) -> list[int]:
        """The sizes to learn at: the user's, or else the ladder."""
        return [self.stated_size] if self.stated_size else self.ladder

    def frozen_sizes(self, *, trains: bool) -> list[int]:
        """The sizes that it may be scored at as it is."""
        if self.stated_size and not (trains and self.pretrained):
            return [self.stated_size]
        if not self.pretrained:
            return self.ladder[:1]
        return self.ladder[-1:] if self.pretrained.size_is_settled else self.ladder

    def learnt_size(self, trained_size: int) -> int:
        """The size to use a learnt model at. Pretrained weights gain from one step up."""
        if self.stated_size or not self.pretrained:
            return trained_size
        return next((size for size in self.ladder if size > trained_size), trained_size)


def load_start(settings: RunSettings, inputs: Inputs, seed: int) -> Start:
    recipe, pretrained, record, others = settings.recipe, None, None, list[Member]()
    if are_embeddings(inputs.images):
        given, found = for_embeddings(inputs.images), Survey(EMBEDDING_SIZE, _ROW_SECONDS)
        return Start(given, "", seed, given.bands, found, [EMBEDDING_SIZE], None, None)
    if settings.init:
        unused = ", in place of the architecture in the recipe"
        say(f"Loading {settings.init}{unused if 'architecture' in settings.stated else ''}.")
        loaded = load_bundle(settings.init)
        pretrained = loaded.for_bands(inputs.bands, inputs.images, settings.stack)
        record = read_record(Path(settings.init).expanduser())
        if settings.heads:
            others = _load_others(settings, loaded, pretrained)
        if settings.length.trains:
            pretrained = pretrained.plain
    bands = pretrained.bands if pretrained else inputs.bands
    found = survey(inputs.images, bands)
    encoder = (pretrained or random_start(recipe.architecture, image_size=1, seed=0)).encoder
    if recipe.image_size:
        for each in (encoder, *(other for _, other in others)):
            each.require_size(recipe.image_size)
    if pretrained:
        ladder = _for_all(size_ladder(pretrained, found.short_edge), encoder, others)
    else:
        ladder = scratch_ladder(encoder.patch_size, found.short_edge)
    size, whole = recipe.image_size, bool(pretrained and pretrained.preprocessing.whole)
    return Start(
        pretrained,
        recipe.architecture,
        seed,
        bands,
        found,
        ladder,
        size,
        record,
        whole,
        others,
        tiling_of(inputs.images),
    )


def _load_others(settings: RunSettings, loaded: Bundle, start: Bundle) -> list[Member]:
    """The encoders to join to `start`, which is `loaded` as it reads these images' bands."""
    # An encoder whose first layer was adapted to many bands also reads them three at a time,
    # and their plain statistics join it.
    is_adapted = start.encoder.channels > 3 == loaded.encoder.channels
    bundles = [loaded] if is_adapted else []
    for name in settings.further_inits:
        say(f"Loading {name}.")
        bundles.append(load_bundle(name))
    if settings.companion and start.encoder.channels <= 3:
        try:
            bundles.append(load_bundle(settings.companion))
            say(f"Joining {settings.companion} to it.")
        except InputError:
            say(f"Going on without {settings.companion}, which could not be fetched.")
    others = [*start.encoder.members[1:], *(_for_images_of(start, each.plain) for each in bundles)]
    spectrum = SpectrumSpec(channels=start.encoder.channels)
    return [*others, (spectrum, spectrum.build())] if is_adapted else others


def _for_images_of(start: Bundle, other: Bundle) -> Member:
    if other.encoder.takes_embeddings or other.encoder.channels not in (3, start.encoder.channels):
        raise InputError("One --init was made for other inputs than these images. Leave it out.")
    return remixed(other.spec, other.encoder, other.preprocessing, start.preprocessing)


def _for_all(ladder: list[int], first: Encoder, others: Sequence[Member]) -> list[int]:
    """The nearest sizes that are whole patches for every encoder."""
    patch = math.lcm(first.patch_size, *(encoder.patch_size for _, encoder in others))
    return sorted({max(1, round(size / patch)) * patch for size in ladder}) if others else ladder
