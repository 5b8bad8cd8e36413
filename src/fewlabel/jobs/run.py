"""Opening a `fit` or `pretrain` run: every check that can be made before the work."""

from dataclasses import asdict
from functools import cached_property
from typing import Any, TypeVar

from pydantic import TypeAdapter

from fewlabel.bundle import Bundle, identify, load_bundle
from fewlabel.data.survey import Survey, survey
from fewlabel.errors import InputError
from fewlabel.hardware import select_hardware
from fewlabel.jobs.inputs import gather
from fewlabel.progress import say
from fewlabel.recipes.build import random_start
from fewlabel.recipes.recipe import BUILT_IN, complete_recipe, flatten, stated_settings
from fewlabel.recipes.sizes import scratch_ladder, size_ladder
from fewlabel.request import Request
from fewlabel.rundir import RunDir

Stage = TypeVar("Stage")


class Run:
    def __init__(self, request: Request) -> None:
        self.request, self.length, self.seed = request, request.length, request.seed
        stated = stated_settings(request.recipe, request.overrides)
        self.recipe = complete_recipe(
            stated,
            method=request.method,
            from_scratch=request.init is None,
        )
        self.hardware = select_hardware(request.device, request.precision)
        self.inputs = gather(request.images, request.labels, request.test, seed=request.seed)
        # A built-in recipe goes by its name, so that a run outlives a change to its values.
        built_in = request.recipe if request.recipe in BUILT_IN else None
        own = flatten(request.overrides) if built_in else stated
        options = {
            "command": request.command,
            **request.length.options(),
            "--init": identify(request.init) if request.init else "none",
            "--recipe": built_in,
            "--seed": request.seed,
            **{key: value for key, value in self.recipe.flat().items() if key in ("method", *own)},
        }
        self.folder = RunDir(request.out, data=self.inputs.fingerprints, options=options)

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
        if self.request.init is None:
            return None
        say(f"Loading {self.request.init}.")
        return load_bundle(self.request.init)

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
