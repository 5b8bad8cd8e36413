"""Opening a run: every check that can be made before the work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fewlabel.errors import InputError
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import identify
from fewlabel.options.learning import TrainingOptions
from fewlabel.options.shared import MemoryOptions
from fewlabel.pipeline.inputs import Inputs, read_inputs
from fewlabel.pipeline.record import RunFolder, RunRecord, read_record
from fewlabel.recipes.settings import RunSettings, resolve_settings
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.process_group import current_group
from fewlabel.runtime.run_files import RUN_FILES, RUN_RECORD, locked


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
    """The caller holds the folder's lock. `inputs` saves reading them again."""
    settings = resolve_settings(options)
    store = FeatureStore(select_hardware(**options.values_of(MemoryOptions)))
    inputs = inputs or read_inputs(options)
    recorded = {
        "command": command,
        **settings.length.options(),
        "--init": identify(settings.init) if settings.init else "none",
        **options.recorded(),
        **settings.recorded,
    }
    saved = read_record(out)
    if saved and saved.last_block and settings.last_block:  # the planner chose its method
        recorded["method"] = settings.last_block.method
    folder = RunFolder(out, RunRecord(data=inputs.fingerprints, options=recorded))
    return Run(settings, inputs, folder, store)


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
