"""The saved model: an encoder, its preprocessing and, after `fit`, a classifier."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, cast

from pydantic import Field, ValidationError
from torch import Tensor

from fewlabel import migrations
from fewlabel.data.columns import Columns
from fewlabel.data.images.band_statistics import measure_bands, require_same_measure
from fewlabel.data.images.bands import Bands
from fewlabel.data.images.kinds import Stack
from fewlabel.data.images.origins import Images, first_embedding
from fewlabel.data.label_syntax import SEVERAL_CLASSES
from fewlabel.data.scenes.cutting import large_image_notes
from fewlabel.data.scenes.grid import tiling_of
from fewlabel.data.scenes.tiling import Tiling
from fewlabel.errors import InputError, some_of
from fewlabel.models.architectures import SavedArchitecture, load_encoder, with_channels
from fewlabel.models.classifier import PREFIX, Classifier, MultiLabelClassifier, load_classifier
from fewlabel.models.encoder import Architecture, Encoder
from fewlabel.models.identity import IdentitySpec
from fewlabel.models.joined import Joined, JoinedSpec
from fewlabel.models.memory import ComparingSpec
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.models.public import load_public, read_tensors, weights_file
from fewlabel.results import EMBEDDING_SIZE
from fewlabel.runtime.config import Settings
from fewlabel.runtime.files import read_json, write_json, write_tensors
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import MODEL_DESCRIPTION, MODEL_WEIGHTS, RUN_RECORD

FORMAT_VERSION = 5


@dataclass(frozen=True)
class Bundle:
    spec: Architecture
    encoder: Encoder
    preprocessing: Preprocessing
    classifier: Classifier | None = None
    size_is_settled: bool = True  # false for public weights, whose best size depends on the images
    heads: dict[str, Tensor] = field(default_factory=dict)  # to continue training with; not saved
    uses_labels: bool = False  # whether the encoder was trained with NNCLR's oracle
    folder: Path | None = None  # of the run that these very weights were loaded from
    tiling: Tiling | None = None  # how its images were cut from larger ones

    @property
    def image_size(self) -> int:
        return self.preprocessing.image_size

    @property
    def bands(self) -> Bands:
        return self.preprocessing.bands

    @property
    def members(self) -> list["Bundle"]:
        """The encoders that a joined model is made of. Other models have none."""
        return [self.with_encoder(encoder, spec) for spec, encoder in self.encoder.members]

    @property
    def plain(self) -> "Bundle":
        """A single network: a joined model's adapted one at its own size, or else the backbone."""
        if isinstance(self.encoder, Joined) and (adapted := self.encoder.adapted):
            spec = adapted.spec
            return self.with_encoder(adapted.network, spec.encoder).at_size(spec.image_size)
        return self.backbone

    @property
    def backbone(self) -> "Bundle":
        """This model, or a joined model's first member."""
        return self.members[0] if self.members else self

    def for_bands(self, found: Bands, images: Images, stack: Stack | None = None) -> "Bundle":
        """The encoder for `images`. A run's model keeps its bands and scale wherever they serve."""
        self.require_compatible(images)
        found = self.as_picked(found, images, stack)
        is_same = self.bands == found and self.encoder.channels == found.channels
        if is_same or (self.size_is_settled and self.bands.suit(found)):
            return self
        own = self if found.channels == self.encoder.channels else self.backbone
        spec, encoder = with_channels(own.spec, own.encoder, found.channels)
        if encoder is not own.encoder:
            say(f"Adapting the first layer from RGB to {found.channels} bands.")
        preprocessing = self.preprocessing.model_copy(update={"bands": found})
        return replace(
            self, spec=spec, encoder=encoder, preprocessing=preprocessing, classifier=None
        )

    def require_compatible(self, images: Images) -> None:
        """Refuse images for a model of embeddings, and embeddings of another length."""
        embedding, width = first_embedding(images), self.encoder.width
        given = len(embedding.image()) if embedding else None
        if self.encoder.takes_embeddings and given != width:
            raise InputError(
                f"The model was fitted on embeddings of {width:,} numbers, and these "
                f"{f'have {given:,}' if given else 'are images'}. Give `predict` embeddings "
                "from the same encoder."
            )
        if isinstance(self.spec, IdentitySpec) and embedding:
            own = self.spec.columns
            if own and embedding.columns and embedding.columns != own:
                raise InputError(
                    f"The model was fitted on the columns {some_of(own)}. Keep to that order."
                )

    def as_picked(self, found: Bands, images: Images, stack: Stack | None = None) -> Bands:
        """`found` for the bands and projection that this model has, unless others were picked."""
        own = self.bands
        was_chosen = own.stack in ("max", "mean") or (own.stack == "first" and own.calibrated)
        if not stack and was_chosen and found.stack != own.stack:
            say(f"Keeping to the model's --stack {own.stack}.")
            found = measure_bands(images, found.picked or (), stack=own.stack, quiet=True)
        if own.picked and not found.picked and (found.count or 3) == own.count:
            say(f"Keeping to the model's --bands {' '.join(map(str, own.picked))}.")
            return measure_bands(images, own.picked, stack=found.stack, quiet=True)
        return found

    def with_encoder(self, encoder: Encoder, spec: Architecture | None = None) -> "Bundle":
        """The same preprocessing for other weights, which the classifier no longer fits."""
        unfitted = replace(self, classifier=None, folder=None)
        return replace(unfitted, spec=spec or self.spec, encoder=encoder)

    def framed(self, *, whole: bool) -> "Bundle":
        """The same weights, for the whole of each image or for its central square."""
        return replace(self, preprocessing=self.preprocessing.model_copy(update={"whole": whole}))

    def at_size(self, image_size: int | None) -> "Bundle":
        """The same weights for another image size, if one is given."""
        if image_size is None:
            return self
        self.encoder.require_size(image_size)
        preprocessing = self.preprocessing.model_copy(update={"image_size": image_size})
        return replace(self, preprocessing=preprocessing, size_is_settled=True)


class _Description(Settings):
    encoder: Annotated[SavedArchitecture | JoinedSpec | ComparingSpec, Field(discriminator="kind")]
    preprocessing: Preprocessing
    classes: tuple[str, ...] | None
    uses_labels: bool = False
    tiling: Tiling | None = None
    multi_label: bool = False


@on_first
def save_bundle(bundle: Bundle, folder: Path) -> None:
    tensors = bundle.encoder.state_dict(prefix="encoder.")
    classifier = bundle.classifier
    if classifier:
        tensors |= classifier.tensors()
    write_tensors(folder / MODEL_WEIGHTS, {n: t.cpu().contiguous() for n, t in tensors.items()})
    description = _Description(
        encoder=cast(SavedArchitecture, bundle.spec),
        preprocessing=bundle.preprocessing,
        classes=classifier.classes if classifier else None,
        uses_labels=bundle.uses_labels,
        tiling=bundle.tiling,
        multi_label=isinstance(classifier, MultiLabelClassifier),
    )
    # Written last: a folder with a description has its weights.
    write_json(folder / MODEL_DESCRIPTION, description.model_dump(), version=FORMAT_VERSION)


def load_bundle(model: str | Path) -> Bundle:
    """Open a run folder, or anything that `load_public` reads."""
    path = Path(model).expanduser()
    folder = path.parent if path.name in (MODEL_WEIGHTS, MODEL_DESCRIPTION) else path
    if (folder / MODEL_DESCRIPTION).is_file():
        return _load_saved(folder)
    if (folder / RUN_RECORD).is_file():
        raise InputError(f"The run in {folder} is unfinished. Run its command again to resume it.")
    public = load_public(str(model))
    encoder = load_encoder(public.spec, public.weights, source=model)
    return Bundle(
        public.spec, encoder, public.preprocessing, size_is_settled=False, heads=public.heads
    )


def saved_tiling(model: str | Path) -> Tiling | None:
    description = _description_of(model)
    return description.tiling if description else None


def columns_for(model: str | Path, columns: Columns) -> Columns:
    """How to read labels for this model. One of several classes an image needs no --multi-label."""
    description = _description_of(model)
    is_multi_label = description and description.multi_label
    return replace(columns, syntax=SEVERAL_CLASSES) if is_multi_label else columns


def _description_of(model: str | Path) -> _Description | None:
    """A run's, without loading its weights."""
    path = Path(model).expanduser()
    folder = path.parent if path.name in (MODEL_WEIGHTS, MODEL_DESCRIPTION) else path
    with suppress(OSError, ValueError):  # it is no run, or loading it will say what is wrong
        return _read_description(folder)
    return None


def _read_description(folder: Path) -> _Description:
    content = read_json(folder / MODEL_DESCRIPTION, version=FORMAT_VERSION)
    return _Description(**migrations.model_description(content))


def for_embeddings(embeddings: Images) -> Bundle:
    """A model with no encoder, whose features are these embeddings themselves."""
    embedding = first_embedding(embeddings)
    assert embedding
    spec = IdentitySpec(width=len(embedding.image()), columns=embedding.columns)
    return Bundle(spec, spec.build(), Preprocessing(image_size=EMBEDDING_SIZE))


def ready_for(
    bundle: Bundle, images: Images, picked: Sequence[int] = (), stack: Stack | None = None
) -> Bundle:
    """The model set up for these images' bands. A run's model refuses images on another scale."""
    bundle.require_compatible(images)
    if bundle.encoder.takes_embeddings:
        return bundle
    for note in large_image_notes(images, bundle.image_size):
        say(note)
    if picked or stack or not bundle.size_is_settled:
        found = measure_bands(images, picked, stack=stack or bundle.bands.stack)
        return bundle.for_bands(found, images, stack)
    own, used = bundle.tiling, tiling_of(images)
    is_overruled = own and used and (own.tile, own.pixel_metres) != (used.tile, used.pixel_metres)
    require_same_measure(images, bundle.bands, of_size=not is_overruled)
    return bundle


def identify(model: str) -> str:
    """A hub id as it is; local weights by their contents, however their path is spelt."""
    path = Path(model).expanduser()
    weights = weights_file(path) if path.is_dir() else path
    if not weights.is_file():
        return model
    with weights.open("rb") as file:
        return f"local weights {hashlib.file_digest(file, 'sha256').hexdigest()[:12]}"


def _load_saved(folder: Path) -> Bundle:
    damaged = InputError(f"The model in {folder} is damaged. Copy it again, or repeat the run.")
    try:
        description = _read_description(folder)
    except ValidationError as error:
        raise damaged from error
    tensors = migrations.model_tensors(read_tensors(folder / MODEL_WEIGHTS))
    classifier = load_classifier(description.classes, tensors) if description.classes else None
    if description.classes and not classifier:
        raise damaged
    if description.multi_label != isinstance(classifier, MultiLabelClassifier):
        raise damaged
    weights = {
        n.removeprefix("encoder."): t for n, t in tensors.items() if not n.startswith(PREFIX)
    }
    encoder = load_encoder(description.encoder, weights, source=folder)
    return Bundle(
        description.encoder,
        encoder,
        description.preprocessing,
        classifier,
        uses_labels=description.uses_labels,
        folder=folder,
        tiling=description.tiling,
    )
