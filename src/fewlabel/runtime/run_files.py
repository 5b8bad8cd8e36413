"""A run folder: what was asked, what was planned and, once finished, the result."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from fewlabel.errors import InputError
from fewlabel.runtime.files import holding, read_json, remove_scratch, require_writable, write_json

FORMAT_VERSION = 1
RUN_RECORD = "run.json"
MODEL_DESCRIPTION = "model.json"
MODEL_WEIGHTS = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"
STORED_VIEWS = "views.safetensors"
EMBEDDINGS = "embeddings.safetensors"
METRICS = "metrics.jsonl"
TEST_PREDICTIONS = "test_predictions.csv"
REPORT = "report.html"
LEARNT_MODEL = "learnt"
_LOCK = ".fewlabel-lock"
_OURS = (
    MODEL_DESCRIPTION,
    MODEL_WEIGHTS,
    CHECKPOINT,
    STORED_VIEWS,
    EMBEDDINGS,
    METRICS,
    TEST_PREDICTIONS,
    REPORT,
    LEARNT_MODEL,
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


def read_record(path: Path) -> dict[str, Any]:
    """All that the run in this folder has recorded, if there is one."""
    record = path / RUN_RECORD
    return read_json(record, version=FORMAT_VERSION) if record.exists() else {}


class RunDir:
    """Opens `path` for one request, and refuses it if it holds another's work.

    `data` maps each input's name to its fingerprint. Nothing is written until it is claimed.
    The caller holds the lock of this folder, or of one above it.
    """

    def __init__(self, path: Path, *, data: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self.path = path
        self._entries: dict[str, Any] = {"data": dict(data), "options": dict(options)}
        require_writable(path / RUN_RECORD)
        if (path / RUN_RECORD).exists():
            self._entries = read_record(path)
            self._require_same(data, options)
        elif taken := [name for name in _OURS if (path / name).exists()]:
            raise InputError(
                f"{path} is not a fewlabel run, and its {taken[0]} would be overwritten. "
                "Choose another --out. Weights alone cannot be resumed; --init starts from them."
            )
        for folder in (path, path / LEARNT_MODEL):
            remove_scratch(folder)

    def recorded(self, name: str) -> Any:
        """What `record` saved under this name, in this process or an earlier one; else None."""
        return self._entries.get(name)

    def record(self, name: str, value: Any) -> None:
        self._entries[name] = value
        self.claim()

    def claim(self) -> None:
        """Mark the folder as this request's. Do so before putting any other file in it."""
        write_json(self.path / RUN_RECORD, self._entries, version=FORMAT_VERSION)

    def _require_same(self, data: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        saved = self._entries.get("options", {})
        changes = [
            f"{name} was {_shown(saved.get(name))} and is now {_shown(options.get(name))}"
            for name in {**saved, **options}
            if saved.get(name) != options.get(name)
        ]
        other = [name for name in data if self._entries.get("data", {}).get(name) != data[name]]
        if other and saved.get("command") == options.get("command"):
            raise InputError(
                f"{self.path} belongs to a run on other data: the {' and the '.join(other)} "
                f"differ. Choose another --out; add --init {self.path} to start from its model."
            )
        if changes:
            raise InputError(
                f"{self.path} holds a run with other settings: {'; '.join(changes[:4])}. "
                "Repeat its settings to resume it, or choose another --out."
            )


def _shown(value: Any) -> str:
    return "not set" if value is None else repr(value)
