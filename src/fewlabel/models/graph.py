"""A user's own network, kept as a list of PyTorch's tensor operations and their weights.

The list is plain JSON, and only this file's interpreter runs it. So a saved model needs neither the
network's source nor a pickle. tracing.py makes the list.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fewlabel.errors import InputError
from fewlabel.models.encoder import Architecture, PixelMaskedEncoder, Weights, band_shares
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.models.pretrained import Pretrained
from fewlabel.runtime.config import Settings

MODEL_TYPE = "fewlabel_graph"
_OPERATORS = "getitem add sub mul truediv floordiv mod pow neg eq ne lt le gt ge and_ or_"
# Besides PyTorch's operations, a graph picks from their results and computes with sizes.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{
        f"sym_{n}": getattr(torch, f"sym_{n}")
        for n in ("float", "int", "max", "min", "not", "sqrt")
    },
}
# An operation that takes any other text is refused, since that text may name a file.
_TEXT_ARGUMENTS = {
    "approximate", "assert_msg", "equation", "indexing", "mode", "norm", "ord", "p", "padding",
    "reduce", "rounding_mode",
}  # fmt: skip


class Step(Settings):
    """Among the arguments, a dictionary of one key stands for what JSON lacks: see `_value`."""

    operation: str
    arguments: list[Any]
    keywords: dict[str, Any]


class Weight(Settings):
    shape: tuple[int, ...]
    dtype: str
    learns: bool  # a parameter; otherwise a buffer or a constant


class GraphSpec(Architecture):
    kind: Literal["graph"] = "graph"
    steps: tuple[Step, ...]  # the last one gives the features
    weights: tuple[Weight, ...]  # in the order of their first use
    width: PositiveInt
    own_channels: PositiveInt  # that the steps take
    channels: PositiveInt
    only_size: PositiveInt | None  # if the steps hold for no other

    def build(self) -> "Graph":
        return Graph(self)


def read_graph(weights: Weights, config: dict[str, Any], name: str) -> Pretrained:
    spec, preprocessing = GraphSpec(**config["graph"]), Preprocessing(**config["preprocessing"])
    return Pretrained(spec, weights, preprocessing)


class Graph(PixelMaskedEncoder):
    """It computes what the network did in evaluation mode, in training too."""

    finetuning_rate = 1e-4

    def __init__(self, spec: GraphSpec) -> None:
        super().__init__()
        self.spec, self.width, self.channels = spec, spec.width, spec.channels
        self.has_one_size = spec.only_size is not None
        for number, weight in enumerate(spec.weights):
            tensor = torch.zeros(weight.shape, dtype=_constant(weight.dtype))
            if weight.learns:
                self.register_parameter(f"weight{number}", nn.Parameter(tensor))
            else:
                self.register_buffer(f"weight{number}", tensor)
        self._last_uses: dict[int, int] = {}
        for number, step in enumerate(spec.steps):
            operation(step.operation)
            used = _results_in([*step.arguments, *step.keywords.values()])
            self._last_uses |= dict.fromkeys(used, number)

    def features(self, images: Tensor) -> Tensor:
        if self.channels != self.spec.own_channels:
            shares = band_shares(self.channels).to(images)
            images = torch.einsum("cb,nbhw->nchw", shares, images)
        if (size := self.spec.only_size) and images.shape[-2:] != (size, size):
            images = nn.functional.interpolate(images, (size, size), mode="bilinear")
        # A copy, since the steps may change their input.
        images, results = images.clone(memory_format=torch.contiguous_format), dict[int, Any]()
        for number, step in enumerate(self.spec.steps):
            arguments = self._value(step.arguments, images, results)
            keywords = {key: self._value(v, images, results) for key, v in step.keywords.items()}
            results = {n: each for n, each in results.items() if self._last_uses.get(n, 0) > number}
            results[number] = operation(step.operation)(*arguments, **keywords)
        return results[number]

    def _value(self, argument: Any, images: Tensor, results: dict[int, Any]) -> Any:
        match argument:
            case list():
                return [self._value(each, images, results) for each in argument]
            case {"result": int(number)}:
                return results[number]
            case {"weight": int(number)}:
                return getattr(self, f"weight{number}")
            case {"input": what}:
                return images.device if what == "device" else images
            case {"torch": str(name)}:
                return _constant(name)
            case {"float": str(text)}:  # infinite, or not a number
                return float(text)
        return argument

    def require_size(self, size: int, *, option: str = "--image-size") -> None:
        self._try_size(size, option=option)

    def checkpoint_activations(self) -> None:
        raise InputError("A module's activations cannot be checkpointed. Use micro_batch instead.")

    def stages(self) -> list[list[nn.Parameter]]:
        """A stage for each matrix or filter, with the biases and gains that follow it."""
        stages: list[list[nn.Parameter]] = []
        for parameter in self.parameters():
            if parameter.ndim > 1 or not stages:
                stages.append([])
            stages[-1].append(parameter)
        return stages


@cache
def operation(name: str) -> Callable[..., Any]:
    """The function that a step names, if all it does is compute."""
    if name in ARITHMETIC:
        return ARITHMETIC[name]
    library, _, rest = name.partition(".")
    packet, _, overload = rest.partition(".")
    found = getattr(getattr(torch.ops.aten, packet, None), overload, None)
    if library == "aten" and isinstance(found, torch._ops.OpOverload):
        arguments = found._schema.arguments
        if {each.name for each in arguments if "str" in str(each.type)} <= _TEXT_ARGUMENTS:
            return found
    raise InputError(
        f"The model uses {name!r}, which is not one of this PyTorch's plain tensor operations. "
        "Upgrade PyTorch, or use another model."
    )


def _constant(name: str) -> Any:
    constant = vars(torch).get(name)
    if not isinstance(constant, torch.dtype | torch.layout | torch.memory_format):
        raise InputError(f"The model uses the unknown type {name!r}. Use another model.")
    return constant


def _results_in(argument: Any) -> Iterator[int]:
    if isinstance(argument, list):
        for each in argument:
            yield from _results_in(each)
    elif isinstance(argument, dict) and "result" in argument:
        yield argument["result"]
