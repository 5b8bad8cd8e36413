"""One ONNX file: normalisation, encoder and classifier, for any batch size."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from fewlabel.errors import InputError, first_line
from fewlabel.exporting.shared import description, difference, trial_images
from fewlabel.models.bundle import Bundle
from fewlabel.models.classifier import Classifier
from fewlabel.models.encoder import Encoder
from fewlabel.runtime.progress import say
from fewlabel.runtime.system import collector_paused

_MOST_BYTES = 2_000_000_000  # of a protocol buffer


class _Whole(nn.Module):
    def __init__(self, bundle: Bundle, encoder: Encoder) -> None:
        super().__init__()
        self.encoder, self.classifier = encoder, bundle.classifier
        self.mean, self.std = torch.tensor(bundle.preprocessing.statistics)[..., None, None]
        self.has_heat = self.classifier and self.classifier.relies_on_patterns(
            encoder.pattern_count
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return (*self.outputs(images).values(),)

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        features, patterns = self.encoder.with_patterns((images - self.mean) / self.std)
        if not (classifier := self.classifier):
            return {"embeddings": features}
        probabilities = classifier.probabilities(features)
        found = {"probabilities": probabilities, "embeddings": features}
        found |= _judgements(classifier, probabilities, features)
        if patterns is not None and self.has_heat:
            found["heat"] = classifier.heat(patterns, classifier.chosen(probabilities))
        return found


def _judgements(
    classifier: Classifier, probabilities: Tensor, features: Tensor
) -> dict[str, Tensor]:
    scores = classifier.anomaly_scores(features)
    alarm = {"unfamiliar": scores > 0} if classifier.alarm else {}
    return {**alarm, **classifier.decisions(probabilities), "anomaly_score": scores}


def require_supported(bundle: Bundle) -> None:
    if sum(tensor.nbytes for tensor in bundle.encoder.state_dict().values()) > _MOST_BYTES:
        raise InputError(
            "An ONNX file holds up to 2 GB, and this model is larger. Use --format timm."
        )


@collector_paused()
def write(bundle: Bundle, path: Path) -> float:
    import onnxruntime

    say("Tracing the model and converting it to ONNX.")
    original = _Whole(bundle, bundle.encoder)
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter's remarks are for developers
        try:
            program = torch.onnx.export(
                _Whole(bundle, bundle.encoder.at_fixed_size(bundle.image_size)).eval(),
                (trial_images(bundle, 2),),
                input_names=["images"],
                output_names=[*original.outputs(trial_images(bundle, 1))],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            why = first_line(error.__cause__ or error)
            raise InputError(
                f"PyTorch cannot write this backbone as ONNX ({why}). Use --format timm."
            ) from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.model.metadata_props.update({k: json.dumps(v) for k, v in description(bundle).items()})
    program.save(path, external_data=False)

    say("Checking the file against the original.")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    gaps = []
    for count in (1, 3):
        images = trial_images(bundle, count)
        expected, outputs = original.outputs(images), session.run(None, {"images": images.numpy()})
        found = dict(zip(expected, map(torch.from_numpy, outputs), strict=True))
        if bundle.classifier:  # from the file's own numbers, since a threshold magnifies rounding
            expected |= _judgements(bundle.classifier, found["probabilities"], found["embeddings"])
        gaps += [difference(found[name].float(), own.float()) for name, own in expected.items()]
    return max(gaps)
