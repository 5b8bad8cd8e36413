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

_MOST_BYTES = 2_000_000_000  # of a protocol buffer


class _Whole(nn.Module):
    def __init__(self, bundle: Bundle, encoder: Encoder) -> None:
        super().__init__()
        self.encoder, self.classifier = encoder, bundle.classifier
        self.mean, self.std = torch.tensor(bundle.preprocessing.statistics)[..., None, None]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.encoder((images - self.mean) / self.std)
        if not (classifier := self.classifier):
            return (features,)
        probabilities = classifier.probabilities(features)
        alarm = [classifier.alarm.excess(features) > 0] if classifier.alarm else []
        return probabilities, features, *alarm, *classifier.decisions(probabilities).values()


def _output_names(classifier: Classifier | None) -> list[str]:
    if classifier is None:
        return ["embeddings"]
    decisions = classifier.decisions(torch.zeros(1, len(classifier.classes)))
    return [
        "probabilities",
        "embeddings",
        *(["unfamiliar"] if classifier.alarm else []),
        *decisions,
    ]


def require_supported(bundle: Bundle) -> None:
    if sum(tensor.nbytes for tensor in bundle.encoder.state_dict().values()) > _MOST_BYTES:
        raise InputError(
            "An ONNX file holds up to 2 GB, and this model is larger. Use --format timm."
        )


def write(bundle: Bundle, path: Path) -> float:
    import onnxruntime

    say("Tracing the model and converting it to ONNX. This can take a minute.")
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter's remarks are for developers
        try:
            program = torch.onnx.export(
                _Whole(bundle, bundle.encoder.at_fixed_size(bundle.image_size)).eval(),
                (trial_images(bundle, 2),),
                input_names=["images"],
                output_names=_output_names(bundle.classifier),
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
        features = bundle.encoder(bundle.preprocessing.normalise(images))
        outputs = map(torch.from_numpy, session.run(None, {"images": images.numpy()}))
        found = dict(zip(_output_names(bundle.classifier), outputs, strict=True))
        gaps.append(difference(found["embeddings"], features))
        if classifier := bundle.classifier:
            gaps.append(difference(found["probabilities"], classifier.probabilities(features)))
            for name, decided in classifier.decisions(found["probabilities"]).items():
                gaps.append(difference(found[name].float(), decided.float()))
        if classifier and classifier.alarm:
            rings = classifier.unfamiliar(found["embeddings"])
            gaps.append(difference(found["unfamiliar"].float(), rings.float()))
    return max(gaps)
