"""The session as the page is told of it. Images go by number, so no caller can name a file."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from fewlabel.data.labels.columns import AUDIT, RANDOM
from fewlabel.errors import InputError
from fewlabel.labelling.session import LabellingSession
from fewlabel.tasks import task_for

_QUEUE, _GRID, _LATEST = 10, 24, 16

Json = dict[str, Any]


class Presenter:
    def __init__(self, session: LabellingSession) -> None:
        self._session, self._names = session, list(session.images)
        self._numbers = {name: number for number, name in enumerate(self._names)}

    def names(self, numbers: Sequence[int]) -> list[str]:
        if not all(0 <= number < len(self._names) for number in numbers):
            raise InputError("There is no such image. Reload the page.")
        return [self._names[number] for number in dict.fromkeys(numbers)]

    def state(self, held: Sequence[str], returned: Sequence[str] = ()) -> Json:
        """`held` are the images that the page will show next, and `returned` go before them."""
        session = self._session
        file, suggester, last = session.file, session.suggester, session.last
        queue = session.order.upcoming(suggester.suggested, _QUEUE)
        suggester.shown = [name for name in (*held, *queue) if not session.is_blind(name)]
        suggester.wake()
        counts, doubtful, standing = file.labelled.counts(), session.doubts(), session.standing()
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
        }

    def similar(self, name: str) -> list[Json]:
        def is_wanted(other: str) -> bool:
            return self._session.order.is_free(other) and not self._session.is_blind(other)

        return self._offers([name, *self._session.suggester.similar(name, is_wanted, _GRID - 1)])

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
