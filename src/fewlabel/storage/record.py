"""run.json: what was asked, and what each finished stage left. Only this module reads it."""

import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from fewlabel import migrations
from fewlabel.data.images.origins import Images
from fewlabel.data.labels.labelled import Labelled
from fewlabel.errors import InputError
from fewlabel.models.bundle import Bundle, save_bundle
from fewlabel.recipes.cost import Cost
from fewlabel.results import EMBEDDING_SIZE, DistillResult, FitResult, PretrainResult, ProtocolScore
from fewlabel.runtime.files import read_json, remove_scratch, require_writable, write_json
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import (
    CHECKPOINT,
    LEARNT_MODEL,
    MODEL_DESCRIPTION,
    MODEL_WEIGHTS,
    PREVIOUS_FIT,
    REPORT,
    RUN_FILES,
    RUN_RECORD,
    TEST_PREDICTIONS,
)
from fewlabel.storage.evidence import Answer, Evidence, Sources
from fewlabel.storage.plan import ReadingPlan, TuningPlan

FORMAT_VERSION = 2
CONTENTS = "contents of the images"  # a key of the fingerprints
_OF_THE_INDEX = ("images", CONTENTS)  # the other fingerprints concern only the labels and the test
_OF_A_FIT = (MODEL_DESCRIPTION, MODEL_WEIGHTS, TEST_PREDICTIONS, REPORT)
# Where the file spells a field otherwise.
_KEYS = {"tuning": "plan", "image_list": "roster"}


class _Stored(BaseModel):
    model_config = ConfigDict(
        frozen=True, alias_generator=lambda name: _KEYS.get(name, name), populate_by_name=True
    )


class ImageList(_Stored):
    """What fixes each training image's row, so that a resume meets the same order."""

    streamed: bool
    left_out: dict[str, str]  # unreadable files that have no row


class Training(_Stored):
    """What learning from the unlabelled images did."""

    steps: int = 0
    images_seen: int = 0
    images_per_second: float = 0.0
    loss: float | None = None
    resumed_from_step: int = 0
    skipped: dict[str, str] = {}
    collapse: str | None = None  # what is wrong with a run that was finished nonetheless


class StudyOutcome(_Stored):
    """The score of one run of a study."""

    scored_by: str  # a digest of the protocol and the test set
    score: ProtocolScore
    training: Training
    image_size: int
    batch_size: int
    cost: Cost
    uses_labels: bool
    skipped: dict[str, str]


class RunRecord(_Stored):
    data: dict[str, str | None]  # each input's fingerprint
    options: dict[str, Any]  # by flag or recipe key
    began_ns: int | None = None  # kept if the fingerprints cover only a sample of the contents
    recipe: dict[str, Any] | None = None
    tuning: TuningPlan | None = None
    reading: ReadingPlan | None = None
    image_list: ImageList | None = None
    training: Training | None = None
    evidence: Evidence | None = None
    sources: Sources | None = None
    answers: list[Answer] | None = None  # of the test or, without one, of the held-out labels
    result: FitResult | PretrainResult | DistillResult | None = None
    outcome: StudyOutcome | None = None
    plans_index: bool = True  # or else labels took part in its plan, so other labels start anew

    @property
    def command(self) -> str | None:
        return self.options.get("command")

    @property
    def of_embeddings(self) -> bool:
        """Whether it is a finished `fit` that was given embeddings in place of images."""
        return isinstance(self.result, FitResult) and self.result.start.image_size == EMBEDDING_SIZE

    @property
    def seed(self) -> int:
        return self.options["--seed"]

    def recognising(
        self, today: Mapping[str, str | None], inputs: Mapping[str, Images | Labelled | None]
    ) -> "RunRecord":
        """This record, with `today`'s fingerprints for those `inputs` that it was made of."""
        return self.model_copy(
            update={"data": migrations.run_fingerprints(self.data, today, inputs)}
        )


@on_first
def read_record(folder: Path) -> RunRecord | None:
    """The record of the run in this folder, if there is one."""
    if not (file := folder / RUN_RECORD).is_file():
        return None
    try:
        stored = read_json(file, version=FORMAT_VERSION)
        return RunRecord.model_validate(migrations.run_record(stored))
    except ValidationError as error:
        raise InputError(f"{file} is damaged. Restore it, or use another folder.") from error


class RunFolder:
    """A folder that is empty, or holds the run that was `asked` for. Others are refused.

    `saved` is the record that the folder holds, if any. A `fit` may be asked for again with other
    labels, since its index does not depend on them.
    Nothing is written until a stage is saved. The caller holds its lock, or that of one above it.
    """

    def __init__(self, path: Path, asked: RunRecord, saved: RunRecord | None) -> None:
        self.path, self.record = path, saved or asked
        self._replaces_model = False
        if saved and _require_same(path, saved, asked):
            self._replaces_model = saved.result is not None
            again = {"data": asked.data, "result": None, "began_ns": time.time_ns()}
            self.record = saved.model_copy(update=again) if saved.plans_index else asked
        _prepare(path, is_run=saved is not None)
        if saved and not (self.record.recipe or self.record.tuning):  # no step can be taken up
            on_first((path / CHECKPOINT).unlink)(missing_ok=True)

    def save_stage(self, **results: Any) -> None:
        """Set these fields, and write the record. It must be the folder's first file."""
        if self._replaces_model:
            _set_aside(self.path)
            self._replaces_model = False
        self.record = self.record.model_copy(update=results)
        unset = {name for name, value in self.record if value is None}
        content = self.record.model_dump(by_alias=True, exclude=unset)
        on_first(write_json)(self.path / RUN_RECORD, content, version=FORMAT_VERSION)

    def keep_start_time(self) -> int:
        """When the run began, or else when it was last saved. The next `save_stage` writes it."""
        began_ns = self.record.began_ns or _written_or_now(self.path / RUN_RECORD)
        self.record = self.record.model_copy(update={"began_ns": began_ns})
        return began_ns

    def save_model(self, bundle: Bundle) -> None:
        self.save_stage()
        save_bundle(bundle, self.path)


@on_first
def _written_or_now(file: Path) -> int:
    return file.stat().st_mtime_ns if file.exists() else time.time_ns()


@on_first
def _prepare(path: Path, *, is_run: bool) -> None:
    require_writable(path / RUN_RECORD)
    if not is_run and (taken := [name for name in RUN_FILES if (path / name).exists()]):
        raise InputError(
            f"{path} is not a fewlabel run, and its {taken[0]} would be overwritten. "
            "Choose another --out. Weights alone cannot be resumed; --init starts from them."
        )
    for folder in (path, path / LEARNT_MODEL):
        remove_scratch(folder)


@on_first
def _set_aside(path: Path) -> None:
    """Keep the fit that the earlier labels gave, in a folder of its own."""
    previous = path / PREVIOUS_FIT
    previous.mkdir(exist_ok=True)
    for name in (RUN_RECORD, *_OF_A_FIT):
        (previous / name).unlink(missing_ok=True)
        if (path / name).exists():
            shutil.copy2(path / name, previous / name)
    for name in (TEST_PREDICTIONS, REPORT):
        (path / name).unlink(missing_ok=True)
    say(f"The labels have changed. The model of the earlier ones is kept in {previous}.")


def _require_same(path: Path, saved: RunRecord, asked: RunRecord) -> bool:
    """Refuse another run. Returns whether this is the same `fit` with other labels."""
    differing = [n for n in asked.data if n in saved.data and saved.data[n] != asked.data[n]]
    other = [name for name in differing if not name.startswith("contents")] or differing
    is_relabelled = saved.command == "fit" and set(_OF_THE_INDEX).isdisjoint(differing)
    if other and saved.command == asked.command and not is_relabelled:
        raise InputError(
            f"{path} belongs to a run on other data: the {' and the '.join(other)} "
            f"differ. Choose another --out; add --init {path} to start from its model."
        )
    changes = [
        f"{name} was {_shown(saved.options.get(name))} and is now {_shown(asked.options.get(name))}"
        for name in saved.options | asked.options
        if saved.options.get(name) != asked.options.get(name)
    ]
    if changes:
        raise InputError(
            f"{path} holds a run with other settings: {'; '.join(changes[:4])}. "
            "Repeat its settings to resume it, or choose another --out."
        )
    return bool(differing)


def _shown(value: Any) -> str:
    return "not set" if value is None else repr(value)
