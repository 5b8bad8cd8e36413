"""The labelling session, apart from the web: what each of the user's actions does."""

import random
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from filelock import Timeout

from fewlabel.data.columns import AUDIT, CONFIRMED_TOGETHER, RANDOM, SUGGESTED, Columns
from fewlabel.data.images.band_statistics import measure_bands
from fewlabel.data.images.origins import Images
from fewlabel.data.images.preview import Viewer
from fewlabel.data.labels.label_file import LabelFile, can_name, class_name
from fewlabel.data.labels.labelled import spelling
from fewlabel.data.labels.working_copy import update_copy
from fewlabel.data.scan import in_sample_order, scan
from fewlabel.data.scenes.cutting import large_image_notes
from fewlabel.errors import InputError, counted, first_line, some_of
from fewlabel.features.store import FeatureStore
from fewlabel.index.build import growing_indexes
from fewlabel.index.index import Index
from fewlabel.labelling.history import History, Step
from fewlabel.labelling.keys import ClassKeys
from fewlabel.labelling.order import Order, Sample
from fewlabel.labelling.standing import (
    Standing,
    as_addition,
    fit_options,
    is_sample,
    of_predictions,
    of_sample,
    of_training,
)
from fewlabel.labelling.suggester import Suggester
from fewlabel.models.bundle import Bundle, columns_for, load_bundle, ready_for, saved_tiling
from fewlabel.options.labelling import LabelOptions
from fewlabel.options.learning import FitOptions
from fewlabel.recipes.settings import settings_for
from fewlabel.results import Doubt, FitResult, LabelResult, skipped_list
from fewlabel.runtime.files import holding
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.progress import say
from fewlabel.runtime.system import shell_command

_ANSWERS_A_BLIND_ONE, _CONFIRMED_A_BLIND_ONE = 3, 20
_FIRST_BLIND_AFTER = 10  # labels; before that, each had better teach the model
_MOST_REFUSALS = 2  # of guesses for one image, after which it is asked about by itself
_DEFAULT_SIZE = 224  # px, the most at which the default encoders see an image


class LabellingSession:
    """One person's labelling. Its methods are for one thread at a time."""

    def __init__(
        self,
        store: FeatureStore,
        own: Bundle | None,  # the given model, if it has a classifier for these labels
        images: Images,
        file: LabelFile,
        viewer: Viewer,
        options: LabelOptions,
        indexes: Iterator[Index],  # of more and more of the images
    ) -> None:
        self.images, self.file, self.viewer, self.options = images, file, viewer, options
        self.order = Order(list(images), file, store.skipped)
        self.history, self.last = History(), Step("")
        self._keys, self._unreadable = ClassKeys(file.path), store.skipped
        self._has_classifier = own is not None
        self._sample, self._blind = Sample(list(images), file, options.seed), dict[str, None]()
        self.saving_to: Path | None = None  # the folder, while the model is being saved
        self.saved: FitResult | None = None
        self.not_saved = ""  # why
        # Classes that are listed even without a label. All others last only as long as their rows.
        self._offered = own.classifier.classes if own and own.classifier else ()
        self.suggester = Suggester(
            store,
            own,
            images,
            indexes,
            lambda: file.labelled,
            self.order.skipped,
            suggests=not options.random,
            seed=options.seed,
        )
        self.refresh()

    def classes(self) -> dict[str, str]:
        """Each class with its key. The file's spelling wins over the model's."""
        names = {spelling(name): name for name in (*self._offered, *self.file.classes)}
        return self._keys.of(names.values())

    def refresh(self) -> None:
        """Take in what another program has done to the file."""
        before = set(self.file.classes)
        self.file.refresh()
        gone = before - set(self.file.classes)
        self._offered = tuple(name for name in self._offered if name not in gone)
        only_checks = self._has_classifier and self.file.is_predictions
        self.suggester.learns = not (only_checks or self._only_measures())
        # A file's blank rows and a model's answers are what the user came to label.
        is_wanted = self.suggester.learns and not (self.options.random or self.file.is_predictions)
        waiting = self._sample.waiting() if is_wanted else []
        asked = set(self.order.asked)
        self._blind = dict.fromkeys(name for name in waiting if name not in asked)

    def guesses_with_own(self) -> bool:
        """Whether the given model's classifier knows more than one from this file would."""
        if not self._has_classifier:
            return False
        if not self.suggester.learns or self.suggester.assessment.classifier is None:
            return True
        given = set(map(spelling, self.file.labelled.counts()))
        offered = set(map(spelling, self._offered))
        return bool(offered - given) or (given == offered and self.suggester.adds_to_model)

    def how_chosen(self, name: str) -> str:
        """Why an image without a label is offered. A blank row says so itself, or nobody knows."""
        if self.file.how_chosen(name) or name in self.order.asked:
            return self.file.how_chosen(name)
        return RANDOM if self.is_blind(name) else SUGGESTED

    def is_blind(self, name: str) -> bool:
        """Whether the model must not sway this image's label, which is to measure it."""
        is_drawn = self.file.how_chosen(name) in (RANDOM, AUDIT)
        return self.options.random or is_drawn or name in self._blind

    def queue(self, length: int, held: Sequence[str] = ()) -> list[str]:
        """The next images, of which every fourth is blind. The page has fixed those `held`."""
        held = [*filter(self.order.is_free, held)]
        chosen = self.order.upcoming(self.suggester.suggested, length + len(held), but=self._blind)
        chosen, queue = [name for name in chosen if name not in held], list[str]()
        blind = [name for name in self._free_blind() if name not in (*held, *chosen)]
        answers = len(self.history.since_blind())
        has_begun = len(self.file.labelled) >= _FIRST_BLIND_AFTER
        while len(queue) < length and (held or chosen or blind):
            is_due = has_begun and answers >= _ANSWERS_A_BLIND_ONE
            goes_first = not chosen or (is_due and not self.order.is_wanted(chosen[0]))
            queue.append((held or (blind if blind and goes_first else chosen)).pop(0))
            answers = 0 if queue[-1] in self._blind else answers + 1
        return queue

    def blind_before_grid(self) -> list[str]:
        """The image to ask about before the next grid, if there is one."""
        confirmed = sum(len(step.images) for step in self.history.since_blind() if step.is_grid)
        return self._free_blind()[:1] if confirmed >= _CONFIRMED_A_BLIND_ONE else []

    def guessed(self, *, surest: bool = True) -> dict[str, list[str]]:
        """The images that a grid may show, by the model's guess for them."""
        if not (found := self.suggester.guessed(own=self.guesses_with_own())):
            return {}
        pool, classifier = found
        refused, classes = self.history.refused(), self.classes()
        names = [
            name
            for name in self._for_grids(pool.names)
            if len(refused.get(name, ())) < _MOST_REFUSALS
        ]
        return {
            label: own if surest else own[::-1]
            for label, own in pool.by_guess(classifier, names, refused).items()
            if all(name in classes for name in self.file.syntax.classes_in(label))
        }

    def similar(self, examples: Sequence[str], label: str | None) -> list[str]:
        """The images most like these, but for any that are known not to have this label."""
        refused, found = self.history.refused(), [*examples, *self.suggester.similar(examples)]
        return [n for n in self._for_grids(dict.fromkeys(found)) if label not in refused.get(n, ())]

    def unfamiliar(self) -> list[str]:
        pool = self.suggester.pool
        return self._for_grids(pool.least_familiar(self.file.labelled)) if pool else []

    def doubts(self) -> list[Doubt]:
        """The doubtful labels that still stand and have not been checked, the worst first."""
        labels, classes = self.file.labelled.labels, self.classes()
        return [
            doubt
            for doubt in self.suggester.assessment.doubts
            if labels.get(doubt.path) == doubt.label
            and all(name in classes for name in self.file.syntax.classes_in(doubt.likely))
            and not self.file.is_checked(doubt.path)
            and not self.is_blind(doubt.path)
        ]

    def standing(self, *, is_last: bool = False) -> Standing:
        """The page shows the model's latest word, but the last must be about the last labels."""
        labelled = self.file.labelled
        if self.file.is_predictions:
            return of_predictions(self.file)
        if self._only_measures():
            return of_sample(labelled, self.options)
        is_stale = is_last and not self.suggester.is_current
        standing = of_training(
            labelled,
            None if is_stale else self.suggester.assessment,
            self.options,
            doubts=len(self.doubts()),
            has_more=any(map(self.order.is_free, self.images)),
        )
        return (
            as_addition(standing, self.options)
            if labelled and self.suggester.adds_to_model
            else standing
        )

    def answer(self, name: str, typed: str) -> None:
        """An exception from a grid is marked as a grid's images are."""
        (label, shown), is_blind = self._class_for(typed), name in self._blind
        group = f"{CONFIRMED_TOGETHER}{name}" if name in self.history.refused() else ""
        change = self.file.assign([name], label, group=group, chosen=self.how_chosen(name))
        self._record(
            Step(f"{shown} for {name}", change, (name,), is_single=True, is_blind=is_blind)
        )

    def confirm(self, names: Sequence[str], typed: str, exceptions: Sequence[str] = ()) -> None:
        """Answer a grid. Its group tells the estimate that the model picked these images."""
        label, shown = self._class_for(typed)
        group = f"{CONFIRMED_TOGETHER}{names[0]}" if names else ""
        change = self.file.assign(names, label, group=group, chosen=SUGGESTED)
        text = f"{shown} for {_some(names)}" + (
            f", but not {len(exceptions)}" if exceptions else ""
        )
        refused = dict.fromkeys(exceptions, label)
        self._record(Step(text, change, (*names, *exceptions), refused=refused, is_grid=True))

    def change(self, names: Sequence[str], typed: str, keep: Collection[str] = ()) -> None:
        """Images that have any of the classes `keep` have them afterwards too."""
        label, shown = self._class_for(typed)
        old = {self.file.labelled.labels.get(name) for name in names} - {label, None}
        instead = f", in place of “{old.pop()}”" if len(old) == 1 else ""
        change = self.file.relabel(names, label, keep=keep, checked=True)
        is_kept = all(edit.before["label"] == edit.after["label"] for edit in change.values())
        shown += ", and other classes as they were," if keep else ""
        text = f"{'Kept ' if is_kept else ''}{shown} for {_some(names)}{instead}"
        self._record(Step(text, change, tuple(names)))

    def clear(self, names: Sequence[str]) -> None:
        change = self.file.relabel(names, "")
        self._record(Step(f"Cleared the label of {_some(names)}", change, tuple(names)))

    def skip(self, names: Sequence[str]) -> None:
        self.order.skip(names)
        text, is_blind = f"Skipped {_some(names)}", names[0] in self._blind
        self._record(Step(text, images=tuple(names), is_skip=True, is_blind=is_blind))

    def skipped(self) -> list[str]:
        return [name for name in self.order.skipped if name not in self.file.labelled.labels]

    def offer_skipped(self) -> list[str]:
        if names := self.skipped():
            self.order.bring_back(names)
            self.last = Step(f"Offering {_some(names)} again")
        return names

    def rename(self, old: str, typed: str) -> None:
        others = [name for name in self._with(old) if name != old]
        new = class_name(typed, others, self.file.syntax)
        if new in others:
            raise InputError(f"“{new}” is a class already. To join the two, merge them.")
        if new != old:
            self._keys.hand_on(old, new)
            self._replace(old, new, f"Renamed “{old}” to “{new}”", loses_class=False)

    def merge(self, old: str, into: str) -> None:
        if into == old or into not in self._with(old):
            raise InputError("Choose another class to merge it with.")
        self._replace(old, into, f"Merged “{old}” into “{into}”", loses_class=True)

    def remove(self, old: str) -> None:
        self._with(old)
        self._replace(old, "", f"Removed the class “{old}”", loses_class=True)

    def restore_lost(self) -> None:
        if rows := self.history.lost(self.file.labelled.labels):
            text = f"Put back {counted(len(rows), 'answer')}"
            self._record(Step(text, self.file.rewrite(rows), tuple(rows)))

    def forget_lost(self) -> None:
        self.history.forget_lost(self.file.labelled.labels)

    def undo(self) -> list[str]:
        """Returns the image to show again, if there is one."""
        return self._reverse(self.history.done, self.history.undone, is_undo=True)

    def redo(self) -> list[str]:
        return self._reverse(self.history.undone, self.history.done, is_undo=False)

    def model_folder(self) -> Path:
        """A new folder beside the labels."""
        path = self.file.path
        names = (f"{path.stem}-model{f'-{n}' if n > 1 else ''}" for n in count(1))
        return next(each for each in map(path.with_name, names) if not each.exists())

    def save(self, fit: Callable[[FitOptions], FitResult]) -> None:
        """Begin the `fit` that would otherwise be the user's next command."""
        if self.saving_to or self.saved:
            return
        if not self.standing().may_save:
            raise InputError("These labels cannot make a model. Finish without one.")
        self.saving_to, self.not_saved = (folder := self.model_folder()), ""

        def run() -> None:
            try:
                self.saved = fit(fit_options(self.options, self.file, folder))
            except Exception as error:  # whatever it is, the page must tell of it
                self.not_saved = f"The model was not saved: {first_line(error)}"
            self.saving_to = None

        self.suggester.after_growing(run)

    def result(self) -> LabelResult:
        now = self.standing(is_last=True)
        estimate, advice, command = now.estimate, f"{now.basis} {now.advice}".strip(), now.command
        if saved := self.saved:
            estimate, advice = saved.estimate, f"The model is saved in {saved.model}."
            advice += f" Its report is {saved.report}." if saved.report else ""
            words = ["fewlabel", "predict", saved.model, str(self.options.images)]
            command = shell_command([*words, "--out", "predictions.csv"])
        return LabelResult(
            str(self.file.path),
            self.file.added,
            self.file.labelled.counts(),
            estimate,
            skipped_list(self._unreadable),
            advice,
            command,
            len(self.file.labelled),
        )

    def _free_blind(self) -> list[str]:
        return [*filter(self.order.is_free, self._blind)]

    def _for_grids(self, names: Iterable[str]) -> list[str]:
        """What is left of the sample joins the grids only when they have no other image."""
        if self.options.random:
            return []
        drawn = {name for name in self.file.asked if self.file.how_chosen(name) in (RANDOM, AUDIT)}
        refused = self.history.refused()
        has_others = any(
            self.order.is_free(name) and name not in self._blind and name not in refused
            for name in self.images
        )
        kept_back = drawn | self._blind.keys() if has_others else drawn
        return [name for name in names if self.order.is_free(name) and name not in kept_back]

    def _only_measures(self) -> bool:
        """Whether the file is a sample to measure a finished model on, and nothing else."""
        labelled = self.file.labelled
        begun = self.options.random or labelled or any(map(self.is_blind, self.file.asked[:1]))
        return self._has_classifier and bool(begun) and is_sample(labelled)

    def _class_for(self, typed: str) -> tuple[str, str]:
        """The label that was meant, and how to tell of it."""
        known, syntax = list(self.classes()), self.file.syntax
        classes: list[str] = []
        for name in syntax.classes_in(typed):
            classes.append(class_name(name, [*known, *classes], syntax))
        label, new = syntax.label_of(classes), [name for name in classes if name not in known]
        if new == [label]:
            return label, f"New class “{label}”"
        return label, f"“{label}” (new: {', '.join(new)})" if new else f"“{label}”"

    def _with(self, name: str) -> list[str]:
        """The classes, of which this must be one."""
        if name not in self.classes():
            raise InputError(f"There is no class “{name}” any more. Choose another.")
        return list(self.classes())

    def _replace(self, old: str, new: str, text: str, *, loses_class: bool) -> None:
        change, before = self.file.replace_class(old, new, note_old=loses_class), self._offered
        renamed = (new if spelling(name) == spelling(old) else name for name in before)
        self._offered = tuple(filter(None, renamed))
        self._record(Step(f"{text} ({counted(len(change), 'label')})", change, offered=before))

    def _record(self, step: Step) -> None:
        if step.change or step.is_skip or step.refused or step.offered is not None:
            self.history.add(step)
        self.last = step
        self.refresh()

    def _reverse(self, source: list[Step], target: list[Step], *, is_undo: bool) -> list[str]:
        if not source:
            return []
        step = source[-1]  # which stays there if the file cannot be written
        change, offered = self.file.revert(step.change), None
        source.pop()
        if step.offered is not None:
            offered, self._offered = self._offered, step.offered
        text = f"{'Undone' if is_undo else 'Redone'}: {step.text}"
        if spared := [name for name in step.change if name not in change]:
            kept = f"Your edit of {_some(spared)} in {self.file.path.name} is kept."
            text = f"{text}. {kept}" if change else f"Nothing was changed. {kept}"
        if change or not spared:
            target.append(replace(step, change=change, offered=offered))
        self.last = Step(text, images=step.images, is_grid=step.is_grid)
        self.refresh()
        if not is_undo:
            self.order.skip(step.images if step.is_skip else ())
            return []
        returned = [name for name in step.images[:1] if name not in self.file.labelled.labels]
        self.order.bring_back([] if step.is_grid else returned)
        return returned


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{len(names):,} images"


@contextmanager
def open_session(options: LabelOptions) -> Iterator[LabellingSession]:
    source, path, seed = options.images, options.answers.resolve(), options.seed
    assert isinstance(source, Path)
    every = scan(source, tiling=options.tiling(saved_tiling(options.model)))
    if odd := [name for name in every if not can_name(name)]:
        say(f"Leaving out {some_of(odd)}, which a CSV file cannot name. Rename them.")
    images = in_sample_order({name: every[name] for name in every if can_name(name)}, seed)
    if options.random:
        images = {name: images[name] for name in random.Random(seed).sample([*images], len(images))}
    columns, own = columns_for(options.model, options.columns), None
    if options.names_model:  # the default is left to load behind the page
        bundle = ready_for(load_bundle(options.model), every, options.bands, options.stack)
        syntax = bundle.classifier and bundle.classifier.syntax
        own = bundle if syntax and syntax.is_exclusive == columns.syntax.is_exclusive else None
        bands = bundle.bands
    else:
        bands = measure_bands(every, options.bands, stack=options.stack)
        for note in large_image_notes(every, _DEFAULT_SIZE):
            say(note)
    store = FeatureStore(select_hardware(options.device, options.precision), quick=True)
    viewer = Viewer(bands, options.show_bands)
    settings = settings_for(options.model, source, stack=options.stack, seed=seed)
    indexes = growing_indexes(in_sample_order(every, seed), options, settings, store)
    with _locked(path):
        if options.answers != options.labels:
            update_copy(path, options.labels, images, source, columns)
            columns = Columns(syntax=columns.syntax)
        file = LabelFile(path, every, source, columns)
        session = LabellingSession(store, own, images, file, viewer, options, indexes)
        with session.suggester.working():
            yield session


@contextmanager
def _locked(labels: Path) -> Iterator[None]:
    lock = labels.with_name(f".{labels.name}.fewlabel-lock")
    try:
        with holding(lock, wait=False):
            yield
    except Timeout as error:
        raise InputError(
            f"Another `fewlabel label` is writing {labels}. End it, or give another --labels."
        ) from error
