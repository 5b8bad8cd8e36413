"""Which columns of a label file to read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Columns:
    """The label file's own names for its columns. None looks for the usual ones."""

    path: str | None = None
    label: str | None = None


USUAL_COLUMNS = Columns()
