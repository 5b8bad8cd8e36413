"""One optimiser step of any method, on one process or several."""

import time
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewlabel.data.images.source import ImageSource
from fewlabel.errors import InputError, TrainingError, is_out_of_memory
from fewlabel.methods.base import Method
from fewlabel.models.encoder import Encoder
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.runtime.batch_norm import batch_norms
from fewlabel.runtime.hardware import Hardware
from fewlabel.runtime.passes import Passes, split
from fewlabel.runtime.process_group import current_group
from fewlabel.runtime.progress import say, say_once
from fewlabel.runtime.signals import deferring_signals
from fewlabel.train.batches import BatchMaker
from fewlabel.train.health import feature_spread
from fewlabel.train.optimizer import OptimizerSettings, apply_schedules, build_optimizer

FEWEST_FOR_BATCH_NORM = 4  # in a micro-batch, so that even an uneven part has two images
_ENOUGH_TIMED_STEPS = 20
_FIRST_LOSS_SCALE = 2.0**10  # lower than PyTorch's, which would cost a short run its first steps


class Trainer:
    """All randomness comes from the seed and the step's number, so there is none to save."""

    features: Tensor  # [B, D] of the latest step

    def __init__(
        self,
        method: Method,
        images: ImageSource,
        *,
        preprocessing: Preprocessing,
        settings: OptimizerSettings,
        hardware: Hardware,
        batch_size: int,
        seed: int,
    ) -> None:
        self.processes = current_group()
        few = (hardware.micro_batch or batch_size) < min(FEWEST_FOR_BATCH_NORM, batch_size)
        if few and batch_norms(method.encoder):
            raise InputError(
                "This encoder has batch norm, which needs several images at once. "
                f"Give --micro-batch {FEWEST_FOR_BATCH_NORM} or more."
            )
        if hardware.checkpoint_activations:
            method.encoder.checkpoint_activations()
        # Batch norm that spans processes changes its layers for each pass, which would recompile.
        if hardware.compiles and not (self.processes.size > 1 and batch_norms(method.encoder)):
            for module in method.modules():
                if isinstance(module, Encoder):
                    module.compile_blocks()
        self.method = method.to(hardware.device).train()
        self.optimizer = build_optimizer(method, settings, batch_size=batch_size)
        self.images, self.settings = images, settings
        self.batches = BatchMaker(images, preprocessing, hardware.device)
        self.hardware, self.batch_size, self.seed = hardware, batch_size, seed
        # In float16, small gradients would round to zero. A step whose gradient overflows is
        # skipped.
        self.scaler = torch.amp.GradScaler(
            hardware.device.type, _FIRST_LOSS_SCALE, enabled=hardware.float16
        )

    def step(self, number: int, progress: float) -> dict[str, Tensor]:
        """Take step `number`, at `progress` through the run. The metrics stay on the device."""
        progress /= self.settings.schedule_length
        rate = apply_schedules(self.optimizer, self.settings, progress)
        try:
            metrics = self._gradients_without_overflow(number, progress)
            self.scaler.unscale_(self.optimizer)
            weights = [weight for weight in self.method.parameters() if weight.grad is not None]
            norm = torch.nn.utils.get_total_norm(_gradients(weights))
            if limit := self.settings.clip_gradient_norm:
                torch.nn.utils.clip_grads_with_norm_(weights, limit, norm)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise self._out_of_memory() from error
            raise
        self.optimizer.zero_grad()
        self.method.after_step(progress)
        return metrics | {"learning_rate": torch.tensor(rate), "gradient_norm": norm}

    def _gradients_without_overflow(self, number: int, progress: float) -> dict[str, Tensor]:
        """A step whose forward pass overflows float16 is undone, and taken again in float32."""
        if not self.hardware.float16:
            return self._gradients_within_memory(number, progress)
        before = [buffer.clone() for buffer in self.method.buffers()]
        metrics = self._gradients_within_memory(number, progress)
        if metrics["loss"].isfinite():  # every process has the same loss
            return metrics
        say_once("Some steps overflow float16, so they are taken again in float32.")
        self.optimizer.zero_grad()
        for buffer, saved in zip(self.method.buffers(), before, strict=True):
            buffer.copy_(saved)
        self.hardware = replace(self.hardware, float16=False)
        metrics = self._gradients_within_memory(number, progress)
        self.hardware = replace(self.hardware, float16=True)
        return metrics

    def _gradients_within_memory(self, number: int, progress: float) -> dict[str, Tensor]:
        """Halve the micro-batch until it fits. Other processes would be left inside an exchange."""
        while True:
            try:
                with self.processes.exchanging():
                    return self.find_gradients(number, progress)
            except (RuntimeError, MemoryError) as error:
                smaller = self._smaller_micro_batch()
                if not (is_out_of_memory(error) and smaller and self.processes.size == 1):
                    raise
            self.optimizer.zero_grad()
            self.hardware = replace(self.hardware, micro_batch=smaller)
            say(f"Out of memory on {self.hardware.device}. Going on with --micro-batch {smaller}.")

    def find_gradients(self, number: int, progress: float) -> dict[str, Tensor]:
        """Give the weights the whole batch's gradient, and return the loss with its metrics."""
        seed = int(np.random.SeedSequence([self.seed, 0, number]).generate_state(1)[0])
        torch.manual_seed(seed + 1)  # for backbones with dropout
        generator, hardware = torch.Generator().manual_seed(seed), self.hardware
        passes = Passes(
            self.method,
            self.processes,
            micro_batch=hardware.micro_batch,
            autocast=hardware.autocast,
            recomputes=hardware.checkpoint_activations,
        )
        parts = split(self.batch_size, self.processes, hardware.micro_batch)[1]
        rows, later = self._rows(number), self._rows(number + 1)
        self.images.expect(*(np.concatenate([r[part] for part in parts]) for r in (rows, later)))
        batch = self.batches.make(rows, self.method.views, generator, progress, passes)
        with hardware.autocast():
            loss = self.method.loss(batch)
        passes.backward(self.scaler.scale(loss.total))
        self.processes.average(_gradients(list(self.method.parameters())))
        self.features = loss.features.detach()
        metrics = {
            "loss": loss.total,
            **loss.metrics,
            "feature_spread": feature_spread(self.features),
        }
        return {name: value.detach() for name, value in metrics.items()}

    def seconds_per_step(self, *, patience: float) -> float:
        """Time steps for up to `patience` seconds, after one to warm up. This alters weights."""
        with deferring_signals() as signals:  # no process may leave while others are in a step
            self.processes.gather(None)
            self.step(0, 0.0)
            self.hardware.synchronize()
            began, steps, goes_on = time.monotonic(), 0, True
            while goes_on and steps < _ENOUGH_TIMED_STEPS:
                steps += 1
                self.step(steps, 0.0)
                self.hardware.synchronize()
                goes_on = self.processes.from_first(time.monotonic() - began < patience)
        if signals:
            raise KeyboardInterrupt
        return (time.monotonic() - began) / steps

    def _rows(self, number: int) -> NDArray[np.int64]:
        """The next images of a fresh shuffle each epoch, leaving out the last, partial batch."""
        epoch, batch = divmod(number, len(self.images) // self.batch_size)
        order = _shuffled(len(self.images), self.seed, epoch)
        return order[batch * self.batch_size : (batch + 1) * self.batch_size]

    def _images_at_once(self) -> int:
        part = split(self.batch_size, self.processes, self.hardware.micro_batch)[1][-1]
        return part.stop - part.start

    def _smaller_micro_batch(self) -> int | None:
        images = self._images_at_once()
        fewest = FEWEST_FOR_BATCH_NORM if batch_norms(self.method.encoder) else 1
        return max(fewest, images // 2) if images > fewest else None

    def _out_of_memory(self) -> TrainingError:
        images, smaller = self._images_at_once(), self._smaller_micro_batch()
        remedies = [f"--micro-batch {smaller}"] if smaller else []
        if not self.hardware.checkpoint_activations:
            remedies.append("--checkpoint-activations")
        same = f"Run the same command with {' or '.join(remedies)}, or use" if remedies else "Use"
        return TrainingError(
            f"Out of memory on {self.hardware.device}, with {images:,} images at a time. "
            f"{same} a smaller --image-size or model."
        )


def _gradients(weights: list[torch.nn.Parameter]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 1, epoch]).permutation(count)
