"""A run's metrics, as lines of JSON that each begin with their step."""

import json
from collections.abc import Mapping
from pathlib import Path

from fewlabel.runtime.files import atomic


def read_metrics(path: Path) -> list[dict[str, float]]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]  # a kill can cut the last


class MetricsLog:
    """Writes to `path`, first dropping the steps that a resume takes again."""

    def __init__(self, path: Path, *, kept_steps: int) -> None:
        self.path = path
        kept = [row for row in read_metrics(path) if row["step"] <= kept_steps]
        with atomic(path) as scratch:
            scratch.write_text("".join(json.dumps(row) + "\n" for row in kept))

    def append(self, step: int, values: Mapping[str, float]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"step": step, **values}) + "\n")
