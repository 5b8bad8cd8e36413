"""Images that a method's head puts together, for the report. Heads themselves are not saved."""

from collections.abc import Sequence

import numpy as np
import torch

from fewlabel.augment.views import Augmentation, ViewSpec
from fewlabel.errors import FewlabelError, first_line
from fewlabel.pipeline.evidence import HeadExamples
from fewlabel.runtime.process_group import on_first
from fewlabel.runtime.progress import say
from fewlabel.train.trainer import Trainer

_MOST_IMAGES, _SHARE_OF_SEEN, _AT_ONCE = 1024, 0.05, 32
_ROWS, _ROW_LENGTH = 8, 7
_UNCHANGED = Augmentation(crop_area=(1, 1), horizontal_flip=0, crops_only=True)


@on_first
def head_examples(trainer: Trainer, names: Sequence[str], images_seen: int) -> HeadExamples | None:
    """Rows of image names, if the method has any. `names` start with the trainer's images."""
    if not (kind := trainer.method.example_kind):
        return None
    try:
        groups = _groups(trainer, images_seen)
    except (RuntimeError, MemoryError, FewlabelError) as error:  # it is not worth a run
        say(f"The report will lack the {kind}: {first_line(error)}")
        return None
    return HeadExamples(kind, [[names[row] for row in group] for group in groups])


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
