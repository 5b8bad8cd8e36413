"""All that an interrupted run needs to go on, in one file that is replaced atomically."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from fewlabel.errors import InputError
from fewlabel.files import atomic
from fewlabel.train.trainer import Trainer

FORMAT_VERSION = 1


@dataclass
class Position:
    """Where a run stands."""

    steps: int  # in all; under a time budget, revised if the machine's speed changes
    step: int = 0  # steps taken
    progress: float = 0.0  # through the schedules; kept so that they bend, not jump, on a revision
    seconds: float = 0.0  # spent on steps
    loss: float | None = None  # mean over the latest logged steps


def save_checkpoint(path: Path, trainer: Trainer, position: Position) -> None:
    tensors = trainer.method.state_dict(prefix="method.")
    for name, weight in trainer.method.named_parameters():
        for slot, tensor in trainer.optimizer.state.get(weight, {}).items():
            tensors[f"optimizer.{name}/{slot}"] = tensor
    # Tensors that share memory, as frozen weights do, must be saved as separate copies.
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    metadata = {"format_version": str(FORMAT_VERSION), "position": json.dumps(asdict(position))}
    with atomic(path) as scratch:
        save_file(copies, scratch, metadata)


def load_checkpoint(path: Path, trainer: Trainer) -> Position:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer fewlabel. Upgrade to resume it.")
        tensors = load_file(path)
        method = {
            n.removeprefix("method."): t for n, t in tensors.items() if n.startswith("method.")
        }
        trainer.method.load_state_dict(method)
    except (SafetensorError, RuntimeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Delete it to train from the start.") from error
    names = {weight: name for name, weight in trainer.method.named_parameters()}
    weights = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
    numbers = {f"optimizer.{names[weight]}": number for number, weight in enumerate(weights)}
    saved = trainer.optimizer.state_dict()
    for name, tensor in tensors.items():
        owner, _, slot = name.partition("/")
        if owner in numbers:
            saved["state"].setdefault(numbers[owner], {})[slot] = tensor.clone()
    trainer.optimizer.load_state_dict(saved)
    return Position(**json.loads(metadata["position"]))
