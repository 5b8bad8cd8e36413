"""The names of the files in a run's folder, and the lock on it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from fewlabel.errors import InputError
from fewlabel.runtime.files import holding, require_writable

RUN_RECORD = "run.json"
MODEL_DESCRIPTION = "model.json"
MODEL_WEIGHTS = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"
TEST_PREDICTIONS = "test_predictions.csv"
REPORT = "report.html"
LEARNT_MODEL = "learnt"
PREVIOUS_FIT = "previous"
_LOCK = ".fewlabel-lock"
RUN_FILES = (
    MODEL_DESCRIPTION,
    MODEL_WEIGHTS,
    CHECKPOINT,
    METRICS,
    TEST_PREDICTIONS,
    REPORT,
    LEARNT_MODEL,
    PREVIOUS_FIT,
)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other commands out of this folder."""
    if path.is_file():
        raise InputError(
            f"{path} is a file, and --out takes a run's folder. Weights alone cannot be resumed: "
            "give them to --init, with a new --out."
        )
    require_writable(path / RUN_RECORD)
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        with holding(path / _LOCK, wait=False):
            yield
    except Timeout as error:
        if Path(error.lock_file).name != _LOCK:
            raise
        raise InputError(
            f"Another process is working in {path}. Wait for it to end, or choose another --out."
        ) from error
    finally:
        with suppress(OSError):  # a refused command leaves nothing behind
            for folder in made:
                folder.rmdir()
