"""One optimiser step of any method."""

import time
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewlabel.data.cache import DecodedImages
from fewlabel.hardware import Hardware
from fewlabel.methods.base import Method
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.train.batches import BatchMaker
from fewlabel.train.optimizer import OptimizerSettings, apply_schedules, build_optimizer


class Trainer:
    """All randomness comes from the seed and the step's number, so there is none to save."""

    def __init__(
        self,
        method: Method,
        images: DecodedImages,
        *,
        preprocessing: Preprocessing,
        settings: OptimizerSettings,
        hardware: Hardware,
        batch_size: int,
        seed: int,
    ) -> None:
        self.method = method.to(hardware.device).train()
        self.optimizer = build_optimizer(method, settings, batch_size=batch_size)
        self.images, self.settings = images, settings
        self.batches = BatchMaker(images, preprocessing, hardware.device)
        self.hardware, self.batch_size, self.seed = hardware, batch_size, seed

    def step(self, number: int, progress: float) -> dict[str, Tensor]:
        """Take step `number`, at `progress` through the run. The metrics stay on the device."""
        seed = int(np.random.SeedSequence([self.seed, 0, number]).generate_state(1)[0])
        torch.manual_seed(seed + 1)  # for backbones with dropout
        generator = torch.Generator().manual_seed(seed)
        progress /= self.settings.schedule_length
        batch = self.batches.make(self._rows(number), self.method.views, generator, progress)
        rate = apply_schedules(self.optimizer, self.settings, progress)
        with self.hardware.autocast():
            loss = self.method.loss(batch)
        loss.total.backward()
        if limit := self.settings.clip_gradient_norm:
            torch.nn.utils.clip_grad_norm_(self.method.parameters(), limit)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.method.after_step(progress)
        metrics = {"loss": loss.total, "learning_rate": torch.tensor(rate), **loss.metrics}
        return {name: value.detach() for name, value in metrics.items()}

    def seconds_per_step(self, *, patience: float) -> float:
        """Time steps for about `patience` seconds, after one to warm up. This alters weights."""
        self.step(0, 0.0)
        self.hardware.synchronize()
        began, steps = time.monotonic(), 0
        while not steps or time.monotonic() - began < patience:
            steps += 1
            self.step(steps, 0.0)
            self.hardware.synchronize()
        return (time.monotonic() - began) / steps

    def _rows(self, number: int) -> NDArray[np.int64]:
        """The next images of a fresh shuffle each epoch, leaving out the last, partial batch."""
        epoch, batch = divmod(number, len(self.images) // self.batch_size)
        order = _shuffled(len(self.images), self.seed, epoch)
        return order[batch * self.batch_size : (batch + 1) * self.batch_size]


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 1, epoch]).permutation(count)
