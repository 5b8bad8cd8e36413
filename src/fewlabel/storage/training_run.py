"""Taking training steps in a run's folder, and doing so only once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import Bundle, load_bundle, save_bundle
from fewlabel.options.shared import RuntimeOptions
from fewlabel.runtime.process_group import current_group, on_first
from fewlabel.runtime.progress import say
from fewlabel.runtime.run_files import CHECKPOINT, MODEL_DESCRIPTION
from fewlabel.storage.record import RunFolder, Training
from fewlabel.train.checkpoint import Position, load_checkpoint
from fewlabel.train.loggers import LoggedRun
from fewlabel.train.loop import Monitor, describe_collapse, train
from fewlabel.train.run_log import open_run_log
from fewlabel.train.trainer import Trainer


@dataclass(frozen=True)
class Learnt:
    bundle: Bundle
    training: Training


@dataclass(frozen=True)
class TrainingRun:
    folder: RunFolder
    destination: Path  # for the learnt encoder
    store: FeatureStore
    options: RuntimeOptions
    compile: str = "auto"  # as the option

    def once(self, learn: Callable[[], Training]) -> Learnt:
        """The encoder that `learn` saves, which is not called if an earlier command finished it."""
        training = self.folder.record.training
        is_saved = on_first((self.destination / MODEL_DESCRIPTION).exists)()
        if not (training and is_saved):
            self.folder.save_stage(training=(training := learn()))
        on_first((self.folder.path / CHECKPOINT).unlink)(missing_ok=True)
        self.store.skipped.update(training.skipped)
        return Learnt(load_bundle(self.destination), training)

    def keep_learnt(self, model: Bundle) -> None:
        """Save the encoder that another command trained for this `model`, if it took steps."""
        training = self.folder.record.training
        is_saved = on_first((self.destination / MODEL_DESCRIPTION).exists)()
        if training and training.steps and not is_saved:
            save_bundle(model.plain, self.destination)

    @property
    def has_given_up(self) -> bool:
        training = self.folder.record.training
        return bool(training and training.collapse and not training.steps)

    def give_up(self, collapse: str) -> None:
        """Record that nothing of the training is used, so that a resume does not repeat it."""
        self.folder.save_stage(training=Training(collapse=collapse))
        on_first((self.folder.path / CHECKPOINT).unlink)(missing_ok=True)

    def take_steps(
        self,
        trainer: Trainer,
        settings: dict[str, Any],  # for loggers
        steps: int,
        *,
        title: str,
        skipped: dict[str, str],
        save: Callable[[], None],
        remarks: Sequence[str] = (),
        deadline: float | None = None,
        max_epochs: int = 0,  # that a deadline may be filled with
        monitor: Monitor | None = None,
    ) -> Training:
        """Train from the folder's checkpoint, if it has one, and `save` the encoder."""
        checkpoint, batch_size = self.folder.path / CHECKPOINT, trainer.batch_size
        resumes = current_group().from_first(checkpoint.exists())
        position = load_checkpoint(checkpoint, trainer) if resumes else Position(steps)
        resumed_from, options = position.step, self.options
        say(
            f"Training {title}batch {batch_size}, {trainer.method.describe()}, "
            f"{position.steps:,} steps, on {trainer.hardware}."
        )
        for remark in remarks:
            say(remark)
        if resumed_from:
            say(f"Resuming after step {resumed_from:,}.")
        logged = LoggedRun(self.folder.path, resumed_from, settings)
        with open_run_log(logged, loggers=options.logger, save_every=options.save_every) as log:
            train(
                trainer,
                position,
                log,
                deadline=None if resumed_from else deadline,
                max_steps=max_epochs * (len(trainer.images) // batch_size),
                monitor=monitor,
                finish_collapsed=options.finish_collapsed,
            )
            save()
        seen = position.step * batch_size
        return Training(
            steps=position.step,
            images_seen=seen,
            images_per_second=seen / position.seconds,
            loss=position.loss,
            resumed_from_step=resumed_from,
            skipped=skipped | position.skipped,
            collapse=describe_collapse(trainer, position) if position.health.symptom else None,
        )
