"""Opening a run: every check that can be made before the work."""

from dataclasses import asdict
from functools import cached_property
from typing import Any, TypeVar

from pydantic import TypeAdapter

from fewlabel.budget import Length
from fewlabel.bundle import Bundle, identify, load_bundle
from fewlabel.data.survey import Survey, survey
from fewlabel.errors import InputError
from fewlabel.hardware import select_hardware
from fewlabel.jobs.inputs import Inputs, gather
from fewlabel.models.architectures import EncoderSpec, named_spec
from fewlabel.progress import say
from fewlabel.recipes.build import random_start
from fewlabel.recipes.recipe import BUILT_IN, Flat, complete_recipe, flatten, stated_settings
from fewlabel.recipes.sizes import scratch_ladder, size_ladder
from fewlabel.request import DEFAULT_START, Request
from fewlabel.rundir import RunDir

Stage = TypeVar("Stage")


class Run:
    def __init__(self, request: Request, inputs: Inputs | None = None) -> None:
        self.request, self.length, self.seed = request, request.length, request.seed
        self._stated = stated_settings(request.recipe, request.overrides)
        self.init = _starting_weights(request, self._stated)
        self.recipe = complete_recipe(
            self._stated, method=request.method, from_scratch=self.init is None
        )
        if self.recipe.epochs and not self.length.stated:
            self.length = Length.of(None, None, self.recipe.epochs)
        if self.recipe.method_settings.uses_labels:
            _require_labels_to_train_on(request)
        self.hardware = select_hardware(request.device, request.precision)
        self.inputs = inputs or gather(
            request.images, request.labels, request.test, seed=request.seed
        )

    @cached_property
    def folder(self) -> RunDir:
        request = self.request
        assert request.out
        # A built-in recipe goes by its name, so that a run outlives a change to its values.
        built_in = request.recipe if request.recipe in BUILT_IN else None
        own = flatten(request.overrides) if built_in else self._stated
        options = {
            "command": request.command,
            **self.length.options(),
            "--init": identify(self.init) if self.init else "none",
            "--recipe": built_in,
            "--seed": request.seed,
            **{key: value for key, value in self.recipe.flat().items() if key in ("method", *own)},
        }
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

    @cached_property
    def survey(self) -> Survey:
        return survey(self.inputs.images)

    @cached_property
    def pretrained(self) -> Bundle | None:
        if self.init is None:
            return None
        unused = "architecture" in self._stated
        say(f"Loading {self.init}{unused * ', in place of the architecture in the recipe'}.")
        return load_bundle(self.init)

    def spec_at(self, image_size: int) -> EncoderSpec:
        if self.pretrained:
            return self.pretrained.spec
        return named_spec(self.recipe.architecture, image_size=image_size)

    def start_at(self, image_size: int) -> Bundle:
        """The starting encoder, pretrained or random, for images of this size."""
        start = self.pretrained or random_start(
            self.recipe.architecture, image_size=image_size, seed=self.seed
        )
        return start.at_size(image_size)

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
    def trains(self) -> bool:
        return self.length.steps != 0 and self.length.epochs != 0

    def require_pair(self, readable: int) -> None:
        if readable < 2:
            raise InputError(
                f"{self.request.images} has only one readable image, and learning compares "
                "images with each other. Add more, or use --steps 0."
            )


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
