"""Every family of encoders, on tiny random models of its class."""

import pytest
import torch
import torch.nn.functional as F
from trainers import scrambled

from fewlabel.models.architectures import named_spec
from fewlabel.models.timm_backbone import TimmSpec


def outputs_of(encoder, names, images):
    found = []
    hooks = [
        encoder.get_submodule(name).register_forward_hook(lambda *call: found.append(call[-1]))
        for name in names
    ]
    output = encoder(images)
    for hook in hooks:
        hook.remove()
    return output, found


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        (named_spec("convnet", image_size=32), [f"blocks.{n}" for n in range(4)]),
        (TimmSpec(name="test_resnet"), [f"model.layer{n}" for n in (1, 2, 3, 4)]),
        (TimmSpec(name="test_convnext"), [f"model.stages.{n}" for n in range(4)]),
        (TimmSpec(name="test_vit"), [f"model.blocks.{n}" for n in (1, 2, 3, 4, 5)]),
    ],
)
def test_layers_are_the_means_of_stages_or_tokens(spec, names):
    encoder, images = scrambled(spec.build()), torch.randn(2, 3, 32, 32, requires_grad=True)
    expected, inside = outputs_of(encoder, names, images)
    output, layers = encoder.forward_intermediates(images)
    torch.testing.assert_close(output, expected)
    assert list(layers) == encoder.layers
    for mean, values in zip(layers.values(), inside, strict=True):
        if values.ndim == 3:
            values = F.layer_norm(values[:, 1:], values.shape[-1:]).mT
        torch.testing.assert_close(mean, values.flatten(2).mean(dim=2))
        assert mean.requires_grad
