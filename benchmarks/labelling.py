"""How many actions the labelling page takes from a simulated user who knows every image's class.

python benchmarks/labelling.py DATA

DATA holds class folders. In the job `all`, the user labels an even sample of it: some images one
by one, and then grids of the model's guesses. In the job `rare`, one class at a time is cut to 1%
of the images, and the user looks for it. An action is a click, or a key or name that answers.
The features are stored in the cache, so only the first run reads the images.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from common import report

from fewlabel.data.images.bands import PICTURES
from fewlabel.data.images.preview import Viewer
from fewlabel.data.labels.label_file import LabelFile
from fewlabel.data.scan import first, in_sample_order, scan
from fewlabel.features.store import FeatureStore
from fewlabel.index.build import quick_index
from fewlabel.labelling.presenter import GridRequest, Presenter
from fewlabel.labelling.session import LabellingSession
from fewlabel.options.labelling import LabelOptions
from fewlabel.options.learning import FitOptions
from fewlabel.recipes.settings import resolve_settings
from fewlabel.runtime.hardware import select_hardware

_AMPLE_SECONDS = 36_000
_ANSWERS_A_FIT = 4  # the model lags behind the user by up to so many images or grids


def truth(name):
    return name.split("/")[0]


class User:
    def __init__(self, session):
        self.session, self.page, self.actions = session, Presenter(session), 0
        self._answers = 0
        session.suggester.grow()
        session.suggester.update()

    @property
    def labels(self):
        return self.session.file.labelled.labels

    def answer(self, name):
        self.session.answer(name, truth(name))
        self._answered(1)

    def answer_next(self):
        self.answer(self.session.queue(1)[0])

    def look_at(self, kind, **request):
        """The next grid's images and label, once any blind image before it is answered."""
        while (grid := self.page.grid(GridRequest(kind=kind, **request)))["blind"]:
            self.answer(grid["blind"][0]["name"])
        return [item["name"] for item in grid["items"]], grid["label"]

    def confirm(self, names, label, *, are_selected=True, refuses=True):
        """The user clicks the fewer kind, after Ctrl+A if need be, and presses Enter."""
        kept = [name for name in names if truth(name) == label]
        others = [name for name in names if name not in kept]
        usual, inverse = (others, kept) if are_selected else (kept, others)
        self.session.confirm(kept, label, others if refuses else ())
        self._answered(min(len(usual), 1 + len(inverse)) + 1)
        return kept

    def _answered(self, actions):
        self.actions, self._answers = self.actions + actions, self._answers + 1
        if self._answers % _ANSWERS_A_FIT == 0:
            self.session.suggester.update()


def label_all(user, singles):
    for _ in range(singles):
        user.answer_next()
    user.actions, label, grids = user.actions + 1, None, 0  # opens Confirm
    while len(user.labels) < len(user.session.images):
        names, label = user.look_at("surest", after=label)
        if names:
            user.confirm(names, label)
            grids += 1
        elif len(user.labels) < len(user.session.images):
            user.answer_next()
    right = sum(truth(name) == own for name, own in user.labels.items()) / len(user.labels)
    blind = [*user.session.file.labelled.chosen.values()].count("random")
    return {"actions": user.actions, "right": round(100 * right, 1), "grids": grids, "blind": blind}


def find_rare(user, rare, singles, most):
    """From no labels: suggested images, then the least familiar ones, then more like the first."""

    def found():
        return [name for name, label in user.labels.items() if label == rare]

    while not found() and user.actions < singles:
        user.answer_next()
    start = 0
    while not found():
        names, _ = user.look_at("unfamiliar", start=start)
        user.actions, start = user.actions + 1, start + len(names)  # opens it, or skips to it
        if rare in map(truth, names):
            user.confirm(names, rare, are_selected=False, refuses=False)
    first_at, numbers = user.actions, {name: n for n, name in enumerate(user.session.images)}
    user.actions, are_few, counts = user.actions + 1, False, {}  # presses +
    for _ in range(most):
        examples = [numbers[name] for name in found()]
        names, _ = user.look_at("similar", size=24, examples=examples, label=rare)
        are_few = 2 * len(user.confirm(names, rare, are_selected=not are_few)) < len(names)
        counts[user.actions] = len(found())
    total = sum(truth(name) == rare for name in user.session.images)
    return {"actions_to_first": first_at, "found_by_actions": counts, "of": total}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", nargs="+", default=["all", "rare"], choices=["all", "rare"])
    for name, default in (("size", 84), ("images", 2000), ("singles", 20), ("seeds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    store = FeatureStore(select_hardware(), quick=True)
    sample = first(in_sample_order(scan(args.data), 0), args.images)
    settings = resolve_settings(FitOptions(args.data, {}, Path(), steps=0, image_size=args.size))

    def sitting(images, seed, job, *details):
        with TemporaryDirectory() as folder:
            options = LabelOptions(args.data, labels=Path(folder, "labels.csv"), seed=seed)
            index = quick_index(images, options, settings, store, _AMPLE_SECONDS)
            file = LabelFile(options.labels, images, args.data, options.columns)
            session = LabellingSession(
                store, None, images, file, Viewer(PICTURES), options, iter([index])
            )
            return job(User(session), *details)

    for seed in range(args.seeds if "all" in args.jobs else 0):
        report(job="all", seed=seed, **sitting(sample, seed, label_all, args.singles))
    for rare in sorted({*map(truth, sample)}) if "rare" in args.jobs else ():
        own = [name for name in sample if truth(name) == rare]
        dropped = set(own[round((len(sample) - len(own)) / 99) :])
        images = {name: origin for name, origin in sample.items() if name not in dropped}
        report(job="rare", rare=rare, **sitting(images, 0, find_rare, rare, args.singles, 3))


if __name__ == "__main__":
    main()
