"""Opening a run: every check that can be made before the work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fewlabel.data.images.fingerprints import SAMPLED, changed_since
from fewlabel.data.images.origins import file_of
from fewlabel.errors import InputError, some_of
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import FORMAT_VERSION, identify
from fewlabel.options.learning import TrainingOptions
from fewlabel.options.shared import MemoryOptions
from fewlabel.pipeline.inputs import Inputs, read_inputs
from fewlabel.recipes.settings import RunSettings, resolve_settings
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.process_group import current_group, on_first
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import RUN_FILES, RUN_RECORD, locked
from fewlabel.storage.record import RunFolder, RunRecord, read_record


@dataclass(frozen=True)
class Run:
    """What a command has opened. Stages are given the parts that they use."""

    settings: RunSettings
    inputs: Inputs
    folder: RunFolder
    store: FeatureStore


def open_run(
    command: str, options: TrainingOptions, out: Path, inputs: Inputs | None = None
) -> Run:
    """Resolve the settings, read the inputs unless given, and check them against the run in `out`.

    The caller holds the folder's lock.
    """
    settings = resolve_settings(options)
    store = FeatureStore(select_hardware(**options.values_of(MemoryOptions)), quick=True)
    saved = read_record(out)
    inputs = inputs or read_inputs(options)
    inits = [settings.init or "", *settings.further_inits]
    recorded = {
        "command": command,
        **settings.length.options(),
        "--init": " + ".join(map(identify, inits)) if settings.init else "none",
        **options.recorded(),
        **settings.recorded,
    }
    if saved and (saved.last_block or saved.joining) and settings.heads:
        recorded["method"] = settings.heads[0].method
    asked = RunRecord(data=inputs.fingerprints, options=recorded, model_format=FORMAT_VERSION)
    folder = RunFolder(out, asked, saved)
    if _knows_only_a_sample(folder.record, inputs):
        began_ns = folder.keep_start_time()
        if saved:
            _warn_of_newer_files(inputs, out, began_ns)
    return Run(settings, inputs, folder, store)


def _knows_only_a_sample(record: RunRecord, inputs: Inputs) -> bool:
    """Whether the record lacks one of the inputs' digests, or has one of a sample only."""
    lacks_one = inputs.fingerprints.keys() - record.data.keys()
    digests = (record.data.get(name) or "" for name in inputs.fingerprints)
    return bool(lacks_one) or any(digest.startswith(SAMPLED) for digest in digests)


@on_first
def _warn_of_newer_files(inputs: Inputs, out: Path, began_ns: int) -> None:
    """Only a warning: copying the images to a cluster's node makes them newer too."""
    if not all(map(file_of, inputs.images.values())):
        say(
            f"Warning: the run in {out} knows only a sample of these images. If any has changed "
            "since it began, choose another --out."
        )
    elif changed := changed_since(inputs.every_image, began_ns):
        say(
            f"Warning: the files {some_of(changed, limit=3)} are newer than the run in {out}, "
            "which knows the contents of only a sample. If you edited them, choose another --out."
        )


@contextmanager
def working_in(out: Path) -> Iterator[None]:
    """Lock a run's folder. If a new run is refused before it has done any work, leave nothing."""
    if current_group().rank:
        yield
        return
    with locked(out):
        is_new = not (out / RUN_RECORD).exists()
        try:
            yield
        except InputError:
            if is_new and not any((out / name).exists() for name in RUN_FILES):
                (out / RUN_RECORD).unlink(missing_ok=True)
            raise
