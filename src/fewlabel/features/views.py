"""What frozen encoders make of augmented views, which heads or a last block learn from.

They are saved in the run's folder as they come, so that a stopped run goes on. V views, N images.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from fewlabel.augment.views import ViewSpec
from fewlabel.data.images.decode import Decoded, decode_each, decode_whole
from fewlabel.data.images.origins import Images
from fewlabel.data.images.source import DecodedImages
from fewlabel.errors import InputError
from fewlabel.features.extract import inference_batch_size
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.runtime.files import write_tensors
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.process_group import current_group, on_first
from fewlabel.runtime.progress import track
from fewlabel.train.batches import BatchMaker

FORMAT_VERSION = 1
FEWEST_IMAGES = 64  # are read even after the deadline


@dataclass(frozen=True)
class ViewReader:
    encode: Callable[[Tensor], Tensor]  # from pixels on the device, to features [B, *shape]
    shape: tuple[int, ...]
    preprocessing: Preprocessing
    views: ViewSpec
    side: int  # that the images are decoded at
    hardware: Hardware
    seed: int

    def read(
        self, images: Images, file: Path, *, deadline: float, save_every: float
    ) -> tuple[Tensor, dict[str, str]]:
        """The features [V, N, ...] of the images there is time for, and the unreadable ones."""
        empty = torch.empty(self.views.count, 0, *self.shape)
        tokens, complete, skipped = _load(file) or (empty, False, {})
        if tokens.shape[2:] != self.shape:
            raise InputError(
                f"{file} was made with other encoders than this command has. Make sure that all "
                "can be loaded as before, or choose another --out."
            )
        parts, done, saved, processes = [tokens], tokens.shape[1], time.monotonic(), current_group()
        readable = (item for item in images.items() if item[0] not in skipped)
        decode = partial(decode_whole, side=self.side, bands=self.preprocessing.bands)
        at_once = max(1, inference_batch_size(self.views.size, self.hardware) // self.views.count)
        waiting = dict(islice(readable, done, None))
        stream = decode_each(waiting, decode, skipped, at_once * processes.size)
        try:
            with track("Reading", start=done) as update:
                while not complete and (batch := [*islice(stream, at_once * processes.size)]):
                    # A batch for each process, so that the views do not depend on their number.
                    start = processes.rank * at_once
                    own = [decoded for _, decoded in batch[start : start + at_once]]
                    parts += processes.gather(self._encode(own, done + start) if own else empty)
                    done += len(batch)
                    update(done, len(images))
                    late = time.monotonic() > deadline and done >= FEWEST_IMAGES
                    complete = processes.from_first(late)
                    if time.monotonic() - saved > save_every:
                        _save(file, parts, complete, skipped)
                        saved = time.monotonic()
            complete = True
        finally:
            _save(file, parts, complete, skipped)
        return torch.cat(parts, dim=1), skipped

    @torch.no_grad()
    def _encode(self, batch: list[Decoded], first_row: int) -> Tensor:
        pixels, shapes = np.stack([d.pixels for d in batch]), np.array([d.shape for d in batch])
        maker = BatchMaker(DecodedImages(pixels, shapes), self.preprocessing, self.hardware.device)
        seed = int(np.random.SeedSequence([self.seed, 2, first_row]).generate_state(1)[0])
        generator = torch.Generator().manual_seed(seed)
        (view,) = maker.make(np.arange(len(batch)), [self.views], generator).views
        with self.hardware.autocast():
            tokens = self.encode(view.render(view.images))
        return tokens.cpu().unflatten(0, (self.views.count, -1))


@on_first
def _load(file: Path) -> tuple[Tensor, bool, dict[str, str]] | None:
    if not file.exists():
        return None
    with safe_open(file, "pt") as stored:
        state = json.loads(stored.metadata()["state"])
        # A copy, since Windows cannot replace a file that is still mapped.
        return stored.get_tensor("readings").clone(), state["complete"], state["skipped"]


def _save(file: Path, parts: list[Tensor], complete: bool, skipped: dict[str, str]) -> None:
    """Not `on_first`, which waits for the other processes: this also runs after a failure."""
    if current_group().rank == 0:
        state = json.dumps({"complete": complete, "skipped": skipped})
        metadata = {"format_version": str(FORMAT_VERSION), "state": state}
        write_tensors(file, {"readings": torch.cat(parts, dim=1)}, metadata)
