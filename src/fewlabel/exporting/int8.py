"""An ONNX file's encoders in 8-bit integers, checked against the original on real images.

What follows the encoders stays as it is, since whitening would magnify the rounding.
"""

import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxruntime import quantization

from fewlabel.data.images.origins import Images
from fewlabel.data.scan import first
from fewlabel.errors import InputError
from fewlabel.features.extract import decoded_squares
from fewlabel.models.bundle import Bundle
from fewlabel.results import Quantised, wilson
from fewlabel.runtime.files import scratch_folder
from fewlabel.runtime.progress import say

Array = NDArray[np.float32]

_IMAGES, _FEWEST_IMAGES, _BATCH = 300, 9, 8
_MOST_CHANGE = 0.02  # of the probabilities, on the mean, for the arithmetic to be in integers too
_SMALL = 4096  # weights, of a layer that is not worth its rounding


def quantise(bundle: Bundle, path: Path, images: Images) -> Quantised:
    """Replace the file. A third of the images set the scales and choose the way; the rest check."""
    squares = [pixels for _, pixels in decoded_squares(bundle, first(images, _IMAGES), {})]
    if sum(map(len, squares)) < _FEWEST_IMAGES:
        raise InputError(f"--int8 needs {_FEWEST_IMAGES} readable images. Give more as --images.")
    pixels = np.concatenate(squares)
    pixels = (pixels.transpose(0, 3, 1, 2) / np.iinfo(pixels.dtype).max).astype(np.float32)
    trial, check = np.split(np.ascontiguousarray(pixels), [len(pixels) // 3])
    say(f"Quantising, and checking the result on {len(check):,} images.")
    original_bytes = path.stat().st_size
    with scratch_folder(path.parent) as folder:
        smaller = folder / "int8.onnx"
        _in_integers(path, smaller, trial)
        before, after, speed_up = _compared(path, smaller, trial)
        if not (computes := speed_up > 1 and _change(before, after) <= _MOST_CHANGE):
            onnx.save(_with_integer_weights(onnx.load(path)), smaller)
        before, after, speed_up = _compared(path, smaller, check)
        smaller.replace(path)
    assert bundle.classifier
    labels, others = (bundle.classifier.answers(torch.from_numpy(p))[0] for p in (before, after))
    agreement = wilson(float(np.mean(np.array(labels) == np.array(others))), len(check))
    size = path.stat().st_size
    return Quantised(
        len(check), agreement, _change(before, after), speed_up, size, original_bytes, computes
    )


def _change(before: Array, after: Array) -> float:
    """The share of the probability that moves to other classes, on the mean."""
    return float(np.abs(before - after).sum(axis=1).mean() / 2)


def _batches(pixels: Array) -> Iterator[dict[str, Array]]:
    return ({"images": pixels[at : at + _BATCH]} for at in range(0, len(pixels), _BATCH))


def _compared(original: Path, other: Path, pixels: Array) -> tuple[Array, Array, float]:
    """Each file's probabilities, and how many times as fast the other is. They take turns."""
    providers = ["CPUExecutionProvider"]
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(
        "session.intra_op.allow_spinning", "0"
    )  # or each slows the other
    sessions = [
        onnxruntime.InferenceSession(each, options, providers) for each in (original, other)
    ]
    answers, seconds = [list[Array](), list[Array]()], []
    for batch in _batches(pixels):
        times = [time.perf_counter()]
        for session, own in zip(sessions, answers, strict=True):
            own.append(session.run(["probabilities"], batch)[0])
            times.append(time.perf_counter())
        seconds.append(np.diff(times))
    speed_up = float(np.median([before / after for before, after in seconds]))
    return np.concatenate(answers[0]), np.concatenate(answers[1]), speed_up


class _Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, pixels: Array) -> None:
        self._batches = _batches(pixels)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._batches, None)


def _layers(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The convolutions, and the linear layers on tokens."""
    weights = {each.name for each in model.graph.initializer}
    ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in model.graph.value_info}
    return [
        node
        for node in model.graph.node
        if node.op_type in ("Conv", "MatMul")
        and node.input[1] in weights
        and (node.op_type == "Conv" or ranks.get(node.input[0], 0) > 2)
    ]


def _in_integers(original: Path, out: Path, pixels: Array) -> None:
    """Convolutions get their scales from `pixels`. Tokens have outliers, so they find their own."""
    model = onnx.load(original)
    names = {
        kind: [node.name for node in _layers(model) if node.op_type == kind]
        for kind in ("Conv", "MatMul")
    }
    # Weights of seven bits: without VNNI, pairs of products are added in 16, which eight overflow.
    options: dict[str, Any] = {"per_channel": True, "reduce_range": True}
    onnx.save(model, out)
    logging.disable(logging.WARNING)  # its advice is for developers
    try:
        if names["Conv"]:
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                out,
                out,
                _Calibration(pixels),
                op_types_to_quantize=["Conv"],
                nodes_to_quantize=names["Conv"],
                activation_type=unsigned,
                **options,
            )
        if names["MatMul"]:
            quantization.quantize_dynamic(out, out, nodes_to_quantize=names["MatMul"], **options)
    finally:
        logging.disable(logging.NOTSET)


def _with_integer_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """As small, and as fast as the original: a runtime turns the weights back once, as it loads."""
    graph = model.graph
    outputs_axes = {node.input[1]: int(node.op_type == "MatMul") for node in _layers(model)}
    for tensor in list(graph.initializer):
        weight, name = numpy_helper.to_array(tensor), tensor.name
        if name not in outputs_axes or weight.size < _SMALL:
            continue
        others = tuple(axis for axis in range(weight.ndim) if axis != outputs_axes[name])
        scales = np.maximum(np.abs(weight).max(axis=others, keepdims=True), 1e-12) / 127
        levels = np.round(weight / scales).astype(np.int8)
        tensor.CopyFrom(numpy_helper.from_array(levels, f"{name}.levels"))
        graph.initializer.append(
            numpy_helper.from_array(scales.astype(np.float32), f"{name}.scales")
        )
        steps = [
            helper.make_node(
                "Cast", [f"{name}.levels"], [f"{name}.cast"], to=onnx.TensorProto.FLOAT
            ),
            helper.make_node("Mul", [f"{name}.cast", f"{name}.scales"], [name]),
        ]
        for node in reversed(steps):
            graph.node.insert(0, node)
    return model
