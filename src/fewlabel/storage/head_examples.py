"""Images that a method's head puts together, for the report. Heads themselves are not saved."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch

from fewlabel.augment.views import Augmentation, ViewSpec
from fewlabel.errors import FewlabelError, first_line
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.storage.evidence import HeadExamples
from fewlabel.train.checkpoint import Position
from fewlabel.train.trainer import Trainer

_MOST_IMAGES, _SHARE_OF_SEEN, _AT_ONCE = 1024, 0.05, 32
_ROWS, _ROW_LENGTH = 8, 7
_UNCHANGED = Augmentation(crop_area=(1, 1), horizontal_flip=0, crops_only=True)


def head_examples(
    trainer: Trainer, names: Sequence[str], position: Position
) -> HeadExamples | None:
    """Rows of image names, if the method has any. `names` start with the trainer's images."""

    def named(groups: list[list[int]]) -> list[list[str]]:
        return [[names[row] for row in group] for group in groups]

    if not (kind := trainer.method.example_kind) or not (groups := example_rows(trainer, position)):
        return None
    earlier = {step: named(rows) for step, rows in position.snapshots.items() if rows}
    return HeadExamples(kind, named(groups), earlier)


@on_first
def example_rows(trainer: Trainer, position: Position) -> list[list[int]]:
    """What the head puts together now. Training can go on as if this had not been called."""
    compiles = trainer.hardware.compiles  # so few images are not worth compiling again for
    try:
        with torch.compiler.set_stance("force_eager") if compiles else nullcontext():
            return _groups(trainer, position.steps * trainer.batch_size)
    except (RuntimeError, MemoryError, FewlabelError) as error:  # it is not worth a run
        say(f"The report will lack the {trainer.method.example_kind}: {first_line(error)}")
        return []
    finally:
        trainer.method.train()


@torch.no_grad()
def _groups(trainer: Trainer, images_seen: int) -> list[list[int]]:
    method, hardware = trainer.method, trainer.hardware
    method.to(hardware.device).eval()
    count = min(
        len(trainer.images), _MOST_IMAGES, max(trainer.batch_size, _SHARE_OF_SEEN * images_seen)
    )
    at_once = min(_AT_ONCE, hardware.micro_batch or trainer.batch_size)
    spec, generator, parts = ViewSpec(method.views[0].size, _UNCHANGED), torch.Generator(), []
    with hardware.autocast():
        for rows in np.split(np.arange(int(count)), range(at_once, int(count), at_once)):
            (view,) = trainer.batches.make(rows, [spec], generator).views
            parts.append(view.through(method.encoder))
        return method.examples(torch.cat(parts), _ROWS, _ROW_LENGTH)
