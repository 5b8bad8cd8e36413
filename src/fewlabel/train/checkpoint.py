"""All that an interrupted run needs to go on, in one file that is replaced atomically."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from fewlabel.errors import InputError, first_line, is_out_of_memory
from fewlabel.runtime.files import write_tensors
from fewlabel.train.health import Health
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
    unlogged: list[dict[str, float]] = field(default_factory=list)  # the metrics of those since
    health: Health = field(default_factory=Health)
    skipped: dict[str, str] = field(default_factory=dict)  # streamed files that were unreadable


def save_checkpoint(path: Path, trainer: Trainer, position: Position) -> None:
    tensors = trainer.method.state_dict(prefix="method.")
    for name, weight in trainer.method.named_parameters():
        for slot, tensor in trainer.optimizer.state.get(weight, {}).items():
            tensors[f"optimizer.{name}/{slot}"] = tensor
    # Tensors that share memory, as frozen weights do, must be saved as separate copies.
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    metadata = {"format_version": str(FORMAT_VERSION), "position": json.dumps(asdict(position))}
    if trainer.scaler.is_enabled():
        metadata["loss_scale"] = json.dumps(trainer.scaler.state_dict())
    write_tensors(path, copies, metadata)


def load_checkpoint(path: Path, trainer: Trainer) -> Position:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        if "position" not in metadata:
            raise InputError(
                f"{path} holds weights alone, with no optimiser or step to resume from. "
                "To start from weights, give them to --init, with a new --out."
            )
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer fewlabel. Upgrade to resume it.")
        tensors = load_file(path)
        method = {
            n.removeprefix("method."): t for n, t in tensors.items() if n.startswith("method.")
        }
        trainer.method.load_state_dict(method)
    except (SafetensorError, RuntimeError, KeyError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"{path} seems damaged ({first_line(error)}). "
            "Restore it, or move it away to train from the start."
        ) from error
    names = {weight: name for name, weight in trainer.method.named_parameters()}
    weights = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
    numbers = {f"optimizer.{names[weight]}": number for number, weight in enumerate(weights)}
    saved = trainer.optimizer.state_dict()
    for name, tensor in tensors.items():
        owner, _, slot = name.partition("/")
        if owner in numbers:
            saved["state"].setdefault(numbers[owner], {})[slot] = tensor.clone()
    trainer.optimizer.load_state_dict(saved)
    if "loss_scale" in metadata:
        trainer.scaler.load_state_dict(json.loads(metadata["loss_scale"]))
    return TypeAdapter(Position).validate_json(metadata["position"])
