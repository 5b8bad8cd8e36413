"""Opening a run: every check that can be made before the work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fewlabel.data.images.fingerprints import SAMPLED, changed_since
from fewlabel.data.images.origins import file_of
from fewlabel.errors import InputError, some_of
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import identify
from fewlabel.options.learning import TrainingOptions
from fewlabel.options.shared import MemoryOptions
from fewlabel.pipeline.inputs import Inputs, read_inputs
from fewlabel.recipes.settings import RunSettings, resolve_settings
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.process_group import current_group, on_first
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
    if saved:
        saved = saved.recognising(inputs.fingerprints, inputs.as_found)
        if not (options.method or "method" in settings.stated):  # it keeps the default of its day
            recorded["method"] = saved.options.get("method")
    folder = RunFolder(out, RunRecord(data=inputs.fingerprints, options=recorded), saved)
    digests = (folder.record.data.get(name) or "" for name in inputs.fingerprints)
    if any(digest.startswith(SAMPLED) for digest in digests):
        began_ns = folder.keep_start_time()
        if folder.record.result:
            _require_unchanged(inputs, out, began_ns)
    return Run(settings, inputs, folder, store)


@on_first
def _require_unchanged(inputs: Inputs, out: Path, began_ns: int) -> None:
    """For a finished run that knows the contents of only a sample of its images.

    An unfinished one may go on: it reads each image as it is now.
    """
    remedy = "Its model is as it was. To learn from the images as they are, choose another --out."
    if not all(map(file_of, inputs.images.values())):
        raise InputError(f"The finished run in {out} cannot tell if these images changed. {remedy}")
    if changed := changed_since(inputs.every_image, began_ns):
        raise InputError(
            f"The files {some_of(changed, limit=3)} are newer than the finished run in {out}, so "
            f"they may have changed. {remedy}"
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
