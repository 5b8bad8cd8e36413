"""The session as the page is told of it. Images go by number, so no caller can name a file."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, Literal

from pydantic import Field

from fewlabel.data.columns import AUDIT, RANDOM
from fewlabel.errors import InputError
from fewlabel.labelling.session import LabellingSession
from fewlabel.runtime.config import Settings
from fewlabel.tasks import task_for

_QUEUE, _LATEST = 10, 16

Json = dict[str, Any]


class GridRequest(Settings):
    kind: Literal["surest", "unsure", "similar", "unfamiliar"]
    size: int = Field(default=48, ge=1, le=200)
    start: int = Field(default=0, ge=0)  # so many images are passed over
    label: str | None = None  # whose guesses to show; by default, the next in turn
    after: str | None = None  # the label of the grid before
    examples: list[int] = Field(default_factory=list)  # to find more like


class Presenter:
    def __init__(self, session: LabellingSession) -> None:
        self._session, self._names = session, list(session.images)
        self._numbers = {name: number for number, name in enumerate(self._names)}

    def names(self, numbers: Sequence[int]) -> list[str]:
        if not all(0 <= number < len(self._names) for number in numbers):
            raise InputError("There is no such image. Reload the page.")
        return [self._names[number] for number in dict.fromkeys(numbers)]

    def state(
        self, held: Sequence[str], returned: Sequence[str] = (), *, is_last: bool = False
    ) -> Json:
        """`held` are the images that the page will show next, and `returned` go before them."""
        session = self._session
        file, suggester, last = session.file, session.suggester, session.last
        queue = session.queue(_QUEUE, () if returned else held)
        suggester.shown = [name for name in (*held, *queue) if not session.is_blind(name)]
        suggester.wake()
        counts, doubtful = file.labelled.counts(), session.doubts()
        standing = session.standing(is_last=is_last)
        return {
            "file": file.path.name,
            "toggles": not file.syntax.is_exclusive,
            "score": task_for(file.syntax).wording.score,
            "images": len(self._names),
            "labels": len(file.labelled),
            "classes": [
                {"name": name, "key": key, "count": counts.get(name, 0)}
                for name, key in session.classes().items()
            ],
            "queue": self._offers(queue),
            "held": self._offers(held),
            "returned": self._offers(returned[:_QUEUE]),
            "last": {
                "text": last.text,
                "image": self._numbers[last.images[0]] if last.images else None,
                "is_grid": last.is_grid,
            },
            "can_undo": bool(session.history.done),
            "can_redo": bool(session.history.undone),
            "skipped": len(session.skipped()),
            "lost": len(session.history.lost(file.labelled.labels)),
            "doubtful": len(doubtful),
            "revision": self._revision(),
            **asdict(standing),
            "advice": standing.advice.replace("`", ""),
            "progress": suggester.progress,
            "problem": suggester.problem,
            "is_current": suggester.is_current or not suggester.learns,
            "has_grids": suggester.learns and not session.options.random,
            "can_confirm": suggester.guessed(own=session.guesses_with_own()) is not None,
            "model": {
                "folder": str(session.saving_to or session.model_folder()),
                "is_saving": bool(session.saving_to),
                "stage": suggester.stage,
                "is_saved": bool(session.saved),
                "has_report": bool(session.saved and session.saved.report),
                "problem": session.not_saved,
            },
        }

    def grid(self, asked: GridRequest) -> Json:
        """Images to answer at once, and any that is to be asked about blind before them."""
        session, label, counts = self._session, asked.label, dict[str, int]()
        if asked.kind == "similar":
            examples = self.names(asked.examples)
            known = [*filter(None, map(session.file.labelled.labels.get, examples))]
            label = label or next(iter(known), None)
            names = session.similar(examples, label)
        elif asked.kind == "unfamiliar":
            names, label = session.unfamiliar(), None
        else:
            guessed = session.guessed(surest=asked.kind == "surest")
            counts = {own: len(guessed[own]) for own in sorted(guessed)}
            if label not in guessed:
                label = self._next_in_turn(guessed, asked.size, asked.after)
            names = guessed.get(label or "", [])
        start = asked.start if asked.start < len(names) else 0
        return {
            "label": label,
            "items": [
                {"id": self._numbers[name], "name": name}
                for name in names[start : start + asked.size]
            ],
            "start": start,
            "total": len(names),
            "counts": [*counts.items()],
            "blind": self._offers(session.blind_before_grid()),
        }

    @staticmethod
    def _next_in_turn(guessed: dict[str, list[str]], size: int, after: str | None) -> str | None:
        """Classes take turns, so that none outgrows the others. The fullest grids go first."""
        in_turn = sorted(guessed, key=lambda label: (label <= (after or ""), label))
        others = [label for label in in_turn if label != after] or in_turn
        return max(others, key=lambda label: min(len(guessed[label]), size), default=None)

    def gallery(self) -> Json:
        """The labelled images by class, the doubtful ones first."""
        session, doubtful = self._session, self._doubtful()
        labels = session.file.labelled.labels

        def tiles(names: Iterable[str]) -> list[Json]:
            return [
                {
                    "id": self._numbers[n],
                    "name": n,
                    "label": labels.get(n),
                    "likely": doubtful.get(n),
                }
                for n in names
                if n in self._numbers
            ]

        latest = [name for name in session.history.latest() if name in labels]
        by_class: dict[str, list[str]] = {name: [] for name in session.classes()}
        for name in dict.fromkeys([*doubtful, *latest, *labels]):
            for own in session.file.syntax.classes_in(labels[name]):
                by_class[own].append(name)
        classless = [n for n, label in labels.items() if not session.file.syntax.classes_in(label)]
        return {
            "revision": self._revision(),
            "doubtful": tiles(doubtful),
            "latest": tiles(latest[:_LATEST]),
            "skipped": tiles(session.skipped()),
            "classless": tiles(classless),
            "classes": [{"name": name, "images": tiles(own)} for name, own in by_class.items()],
        }

    def _offers(self, names: Sequence[str]) -> list[Json]:
        """An image of a random sample has no guesses, which would sway its label."""
        session = self._session
        classes, own = session.classes(), session.guesses_with_own()
        offers = []
        for name in names:
            is_blind = session.is_blind(name)
            guesses = [] if is_blind else session.suggester.guesses(name, classes, own=own)
            offers.append(
                {
                    "id": self._numbers[name],
                    "name": name,
                    "guesses": [asdict(guess) for guess in guesses],
                    "free": session.order.is_free(name),
                    "blind": is_blind,
                    "origin": self._origin(name),
                }
            )
        return offers

    def _origin(self, name: str) -> str:
        session = self._session
        if name in session.file.predicted:
            return (
                f"predicted as “{session.file.predicted[name]}”"
                if not session.is_blind(name)
                else ""
            )
        drawn = {RANDOM: "drawn at random", AUDIT: "drawn for an audit"}
        blank = f"a blank row of {session.file.path.name}" if name in session.order.asked else ""
        return drawn.get(session.how_chosen(name), blank)

    def _doubtful(self) -> dict[str, str]:
        difference = self._session.file.syntax.difference
        return {each.path: difference(each.label, each.likely) for each in self._session.doubts()}

    def _revision(self) -> str:
        """Text that changes whenever the gallery does."""
        session = self._session
        parts = (session.file.labelled.labels.items(), self._doubtful().items())
        return str(hash((*map(tuple, parts), *session.classes(), *session.skipped())))
