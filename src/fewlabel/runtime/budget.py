"""A command's time allowance."""

import re
import time
from dataclasses import dataclass

from fewlabel.errors import InputError

DEFAULT_BUDGET_SECONDS = 600.0
_UNIT_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


def parse_duration(budget: str | float, *, option: str = "--budget") -> float:
    """Seconds in `90s`, `10m`, `1h30m` or a Python number. Text needs its unit."""
    if isinstance(budget, str):
        part = r"(\d+(?:\.\d+)?)\s*(d|h|m|s)(?:in|ec)?\s*"
        text = budget.strip().lower()
        parts = re.findall(part, text) if re.fullmatch(f"(?:{part})+", text) else []
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    else:
        seconds = budget
    if not 0 < seconds < float("inf"):
        raise InputError(f"{option} {budget!r} is not a length of time. Write 90s, 10m or 2h.")
    return float(seconds)


@dataclass(frozen=True)
class Budget:
    """`seconds` from `began`, a reading of the monotonic clock. Infinite means no limit."""

    seconds: float
    began: float

    @property
    def limited(self) -> bool:
        return self.seconds < float("inf")

    def at(self, share: float) -> float:
        """The clock's reading when this share is spent."""
        return self.began + share * self.seconds

    def spent(self) -> float:
        return time.monotonic() - self.began


@dataclass(frozen=True)
class Length:
    """How long to run. A count of steps or epochs, if given, sets the training's length."""

    budget: Budget
    steps: int | None = None
    epochs: int | None = None
    stated: bool = True  # false for the default, which gives way to a recipe's own length

    @property
    def timed(self) -> bool:
        return self.steps is None and self.epochs is None

    @property
    def trains(self) -> bool:
        return self.steps != 0 and self.epochs != 0

    @classmethod
    def of(cls, budget: str | float | None, steps: int | None, epochs: int | None) -> "Length":
        """Check the user's options, and start the clock."""
        options = {"--budget": budget, "--steps": steps, "--epochs": epochs}
        given = [name for name, value in options.items() if value is not None]
        # Without training, a budget still limits the time spent on embedding.
        if len(given) > 1 and (steps != 0 or epochs is not None):
            raise InputError(f"{' and '.join(given)} each set the run's length. Give only one.")
        if (steps or 0) < 0 or (epochs or 0) < 0:
            raise InputError(f"{given[-1]} cannot be negative. Give 0 or more.")
        if budget is not None:
            seconds = parse_duration(budget)
        else:
            seconds = float("inf") if steps or epochs else DEFAULT_BUDGET_SECONDS
        return cls(Budget(seconds, time.monotonic()), steps, epochs, stated=bool(given))

    def options(self) -> dict[str, float | None]:
        seconds = self.budget.seconds if self.budget.limited else None
        return {"--budget (seconds)": seconds, "--steps": self.steps, "--epochs": self.epochs}
