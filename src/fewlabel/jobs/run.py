"""Opening a run: every check that can be made before the work."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from fewlabel.data.images.bands import Bands
from fewlabel.data.images.survey import Survey, survey
from fewlabel.errors import InputError
from fewlabel.jobs.inputs import Inputs, gather
from fewlabel.methods.base import Setup
from fewlabel.models.architectures import named_spec
from fewlabel.models.bundle import Bundle, identify, load_bundle
from fewlabel.models.encoder import Architecture
from fewlabel.models.vit import ViTSpec
from fewlabel.recipes.build import random_start
from fewlabel.recipes.cost import Cost, count_cost, fitting_micro_batch
from fewlabel.recipes.presets import preset_keys
from fewlabel.recipes.recipe import (
    BUILT_IN,
    LAST_BLOCK_METHOD,
    Flat,
    complete_recipe,
    flatten,
    stated_settings,
)
from fewlabel.recipes.sizes import scratch_ladder, size_ladder
from fewlabel.request import DEFAULT_START, Conduct, Request
from fewlabel.runtime.budget import Length
from fewlabel.runtime.crew import process_count
from fewlabel.runtime.hardware import Hardware, select_hardware
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import RunDir, read_record
from fewlabel.train.trainer import FEWEST_FOR_BATCH_NORM

Stage = TypeVar("Stage")

_SURELY_FITTING_PIXELS = 16 * 112**2  # in a batch; counting its cost would take longer than a step


class Run:
    def __init__(self, request: Request, inputs: Inputs | None = None) -> None:
        self.request, self.length, self.seed = request, request.length, request.seed
        self.overrides = preset_keys(request.presets) | flatten(request.overrides)
        self._stated = stated_settings(request.recipe, self.overrides)
        self.init = _starting_weights(request, self._stated)
        self.recipe = complete_recipe(
            self._stated, method=request.method, from_scratch=self.init is None
        )
        if self.recipe.epochs and not self.length.stated:
            self.length = Length.of(None, None, self.recipe.epochs)
        if self.recipe.method_settings.uses_labels:
            _require_labels_to_train_on(request)
        if self.recipe.learns == "last-block" and request.command != "fit":
            raise InputError(
                "Labels choose where a last block reads. Use `fit`, or another recipe."
            )
        self.conduct, self.hardware = request.conduct, hardware_asked_for(request.conduct)
        self._costs: dict[tuple[int, int], Cost] = {}
        self.inputs = inputs or gather(
            request.images,
            request.labels,
            request.test,
            seed=request.seed,
            bands=request.bands,
            columns=request.columns,
        )

    @cached_property
    def folder(self) -> RunDir:
        request = self.request
        assert request.out
        # A built-in recipe goes by its name, so that a run outlives a change to its values.
        built_in = request.recipe if request.recipe in BUILT_IN else None
        own = self.overrides if built_in else self._stated
        weights = request.class_weights
        options = {
            "command": request.command,
            **self.length.options(),
            "--init": identify(self.init) if self.init else "none",
            "--recipe": built_in,
            "--seed": request.seed,
            "--augment": list(request.presets) or None,
            "--bands": list(request.bands) or None,
            "--class-weights": dict(weights) if isinstance(weights, Mapping) else weights,
            **{key: value for key, value in self.recipe.flat().items() if key in ("method", *own)},
        }
        if not (request.method or request.recipe) and _learnt_a_last_block(request.out):
            options["method"] = LAST_BLOCK_METHOD  # the default that it was started with
        return RunDir(request.out, data=self.inputs.fingerprints, options=options)

    def recall(self, name: str, kind: type[Stage]) -> Stage | None:
        """The dataclass that a finished stage left, perhaps in an earlier process."""
        saved = self.folder.recorded(name)
        return None if saved is None else TypeAdapter(kind).validate_python(saved)

    def remember(self, name: str, stage: Any) -> None:
        self.folder.record(name, asdict(stage))

    def recall_result(self, kind: type[Stage]) -> Stage | None:
        if (result := self.recall("result", kind)) is not None:
            say(f"The run in {self.folder.path} is already finished.")
        return result

    @property
    def bands(self) -> Bands:
        return self.pretrained.bands if self.pretrained else self.inputs.bands

    @cached_property
    def survey(self) -> Survey:
        return survey(self.inputs.images, self.bands)

    @cached_property
    def pretrained(self) -> Bundle | None:
        if self.init is None:
            return None
        unused = "architecture" in self._stated
        say(f"Loading {self.init}{unused * ', in place of the architecture in the recipe'}.")
        return load_bundle(self.init).for_bands(self.inputs.bands, self.inputs.images)

    @cached_property
    def start_record(self) -> dict[str, Any]:
        """What the start recorded, if it is an earlier run."""
        return read_record(Path(self.init).expanduser()) if self.init else {}

    def spec_at(self, image_size: int) -> Architecture:
        if self.pretrained:
            return self.pretrained.spec
        return named_spec(
            self.recipe.architecture, image_size=image_size, channels=self.bands.channels
        )

    def start_at(self, image_size: int) -> Bundle:
        """The starting encoder, pretrained or random, for images of this size."""
        start = self.pretrained or random_start(
            self.recipe.architecture, image_size=image_size, seed=self.seed, bands=self.bands
        )
        return start.at_size(image_size)

    def cost(self, image_size: int, batch_size: int) -> Cost:
        if (image_size, batch_size) not in self._costs:
            self._costs[image_size, batch_size] = count_cost(
                self.recipe,
                self.spec_at(image_size),
                Setup(image_size, batch_size, len(self.inputs.images), self.recipe.augment),
                bfloat16=self.hardware.bfloat16,
                recomputes=self.hardware.checkpoint_activations,
            )
        return self._costs[image_size, batch_size]

    def hardware_for(self, image_size: int, batch_size: int) -> Hardware:
        """With a micro-batch, if the user gave none and a stated batch would not fit at once."""
        small = not self.recipe.batch_size or batch_size * image_size**2 <= _SURELY_FITTING_PIXELS
        if self.hardware.micro_batch or small:
            return self.hardware
        # The rest is for temporaries and pixels and, unless it is a GPU's, for other programs.
        share = 0.75 if self.hardware.device.type == "cuda" else 0.5
        size = fitting_micro_batch(
            self.cost(image_size, batch_size),
            processes=process_count(),
            available=self.hardware.memory_bytes() * share,
            least=1 if isinstance(self.spec_at(image_size), ViTSpec) else FEWEST_FOR_BATCH_NORM,
        )
        return replace(self.hardware, micro_batch=size)

    @cached_property
    def ladder(self) -> list[int]:
        """The image sizes that suit the start and the images, smallest first."""
        short_edge = self.survey.short_edge
        start = self.pretrained or random_start(self.recipe.architecture, image_size=1, seed=0)
        if self.recipe.image_size:
            start.encoder.require_size(self.recipe.image_size)
        if self.pretrained:
            return size_ladder(self.pretrained, short_edge)
        return scratch_ladder(start.encoder.patch_size, short_edge)

    @property
    def sizes(self) -> list[int]:
        """The sizes to train at: the user's, or else the ladder."""
        return [self.recipe.image_size] if self.recipe.image_size else self.ladder

    @property
    def images_path(self) -> str | None:
        images = self.request.images
        return str(images.resolve()) if isinstance(images, Path) else None

    @property
    def trains(self) -> bool:
        return self.length.steps != 0 and self.length.epochs != 0

    def require_pair(self, readable: int) -> None:
        if readable < 2:
            raise InputError(
                f"{self.request.images} has only one readable image, and learning compares "
                "images with each other. Add more, or use --steps 0."
            )


def _learnt_a_last_block(out: Path) -> bool:
    return read_record(out).get("recipe", {}).get("learns") == "last-block"


def _starting_weights(request: Request, stated: Flat) -> str | None:
    if request.init == "auto":
        return None if "architecture" in stated else DEFAULT_START
    if request.init and "architecture" in request.overrides:
        raise InputError(
            "An architecture is set, but starting weights bring their own. "
            "Use --init none, or remove that key."
        )
    return request.init


def _require_labels_to_train_on(request: Request) -> None:
    if request.command == "fit":
        raise InputError(
            "The oracle neighbour trains on the labels, so `fit` could not estimate accuracy from "
            "them. Use `pretrain --labels`, then `evaluate`."
        )
    if not request.labels:
        raise InputError("nnclr.positive=oracle picks neighbours by their class. Add --labels.")


def hardware_asked_for(conduct: Conduct) -> Hardware:
    return replace(
        select_hardware(conduct.device, conduct.precision),
        micro_batch=conduct.micro_batch,
        checkpoint_activations=conduct.checkpoint_activations,
    )
