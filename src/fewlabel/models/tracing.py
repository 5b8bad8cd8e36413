"""Turning a `torch.nn.Module` into a model folder, which holds a graph (graph.py) and no code."""

import copy
import hashlib
import json
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Node

from fewlabel.errors import InputError, first_line
from fewlabel.models.architectures import load_encoder
from fewlabel.models.encoder import Encoder, Weights, mean_cell, normed_tokens
from fewlabel.models.graph import ARITHMETIC, MODEL_TYPE, GraphSpec, Step, Weight
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.models.pretrained import timm_preprocessing

_OTHER_SIZES = (32, 64, 112)  # at which the graph must agree with the module, to be used at any
_TOLERANCE = 1e-4  # of the largest feature, or of one
# How tensors lie in memory and their types change with the device and the precision.
_RENAMED = {"aten.view.default": "aten.reshape.default"}
_DROPPED = "aten._assert_tensor_metadata.default"


def write_module(module: nn.Module, folder: Path, *, image_size: int | None) -> None:
    """Write what `load_public` reads. `module` itself is never run or changed."""
    preprocessing = Preprocessing(image_size=image_size or Preprocessing().image_size)
    try:
        if stated := getattr(module, "pretrained_cfg", None):
            own_size = stated.get("input_size", [preprocessing.image_size])[-1]
            preprocessing = timm_preprocessing(stated, own_size, has_one_size=True)
        pooled = _Pooled(copy.deepcopy(module)).to("cpu", torch.float32).eval()
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            spec, weights = _traced(pooled, preprocessing.image_size)
    except InputError:
        raise
    except Exception as error:  # of the user's own code, or of torch.export
        raise InputError(
            f"{type(module).__name__} cannot be an encoder: {first_line(error)}. It must take "
            f"images [B, C, {preprocessing.image_size}, {preprocessing.image_size}], or of the "
            "image_size given, and be traceable by torch.export, with no branch on their values."
        ) from error
    graph = spec.model_dump()
    config = {"model_type": MODEL_TYPE, "graph": graph, "preprocessing": preprocessing.model_dump()}
    text = json.dumps(config)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(text)
    # A run knows its start by this file, and the same weights may be put to another use.
    digest = hashlib.sha256(text.encode()).hexdigest()
    save_file(weights, folder / "model.safetensors", {"config": digest})


class _Pooled(nn.Module):
    """One vector for each image, from vectors, tokens, maps or the output of transformers."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        output = self.module(images)
        if isinstance(output, Mapping):
            output = output.get("pooler_output", output.get("last_hidden_state"))
        if not isinstance(output, Tensor) or output.ndim not in (2, 3, 4):
            raise TypeError("it returns no tensor [B, D], [B, N, D] or [B, D, H, W]")
        if output.ndim == 2:
            return output.clone()  # so that the last step is the one that gives it
        return normed_tokens(output).mean(dim=1) if output.ndim == 3 else mean_cell(output)


def _traced(module: nn.Module, size: int) -> tuple[GraphSpec, Weights]:
    first = next((each for each in module.modules() if isinstance(each, nn.Conv2d)), None)
    channels = first.in_channels if first else 3
    width = module(_trial_images(2, channels, size)).shape[1]
    program = torch.export.export(
        module,
        (_trial_images(2, channels, size),),
        dynamic_shapes=({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},),
        strict=False,
    )
    if any(node.op == "get_attr" for node in program.graph.nodes):  # such as a no_grad block
        program = program.run_decompositions({})
    steps, tensors = _steps(program)
    spec = GraphSpec(
        steps=tuple(steps),
        weights=tuple(
            Weight(shape=t.shape, dtype=_name(t.dtype), learns=isinstance(t, nn.Parameter))
            for t in tensors
        ),
        width=width,
        own_channels=channels,
        channels=channels,
        only_size=None,
    )
    weights = {f"weight{n}": t.detach().contiguous().clone() for n, t in enumerate(tensors)}
    graph = load_encoder(spec, weights, source="the module")
    if not all(_agrees(graph, module, count, size) for count in (1, 3)):
        raise ValueError(
            "its traced graph gives other features, as with randomness or a fixed batch"
        )
    takes_any_size = all(_agrees(graph, module, 2, other) for other in _OTHER_SIZES)
    return spec.model_copy(update={"only_size": None if takes_any_size else size}), weights


def _agrees(graph: Encoder, module: nn.Module, count: int, size: int) -> bool:
    images = _trial_images(count, graph.channels, size)
    try:
        expected, found = module(images.clone()), graph(images)
    except Exception:  # each library refuses a size in its own way
        return False
    limit = _TOLERANCE * max(1, float(expected.abs().max()))
    fits = found.shape == expected.shape == (count, graph.width)
    return fits and float((found - expected).abs().max()) <= limit


def _trial_images(count: int, channels: int, size: int) -> Tensor:
    return torch.randn(count, channels, size, size, generator=torch.Generator().manual_seed(0))


def _steps(program: ExportedProgram) -> tuple[list[Step], list[Tensor]]:
    """The program's operations, and the weights that they use."""
    stored = {**program.state_dict, **program.constants}
    inputs = {each.arg.name: each.target for each in program.graph_signature.input_specs}
    results: dict[Node, int] = {}
    numbers: dict[Any, int] = {}  # by tensor, so that tied weights stay one

    def written(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [written(each) for each in value]
        if isinstance(value, Node) and value.op == "placeholder":
            if (target := inputs[value.name]) is None:
                return {"input": "images"}
            return {"weight": numbers.setdefault(stored[target], len(numbers))}
        if isinstance(value, Node):
            return {"result": results[value]}
        if isinstance(value, torch.device):
            return {"input": "device"}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": _name(value)}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        return value

    names, steps = {function: name for name, function in ARITHMETIC.items()}, list[Step]()
    for node in program.graph.nodes:
        if node.op == "call_function" and str(node.target) != _DROPPED:
            name = names.get(node.target) or _RENAMED.get(str(node.target), str(node.target))
            keywords = {key: written(value) for key, value in node.kwargs.items()}
            results[node] = len(steps)
            steps.append(Step(operation=name, arguments=written(node.args), keywords=keywords))
    return steps, list(numbers)


def _name(constant: object) -> str:
    return str(constant).removeprefix("torch.")
