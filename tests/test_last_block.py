"""Learning a new last block from views that a frozen ViT reads once."""

import signal

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from trainers import scrambled

import fewlabel
from fewlabel.models.architectures import named_spec
from fewlabel.models.encoder import Layer
from fewlabel.models.last_block import LastBlock, Whitener, with_last_block
from fewlabel.models.vit import ViT

pytestmark = pytest.mark.usefixtures("five_folds")


@pytest.mark.parametrize("tap", [Layer(2, mean=True), Layer(4, mean=False)])
@torch.no_grad()
def test_the_written_block_computes_what_was_trained(tap):
    start = scrambled(named_spec("vit-mini/4", image_size=16).build())
    images = torch.randn(100, 3, 16, 16)
    views = (images, images + 0.3 * torch.randn_like(images))
    readings = torch.stack([start.pooled_tokens(view, tap.depth) for view in views])
    whitener, block = Whitener(tap, readings), LastBlock(128, start.width)
    block(whitener(readings[0]))  # gives the batch norm statistics of its own
    expected = F.layer_norm(scrambled(block)(whitener(readings[0])), [start.width])
    spec, model = with_last_block(start, whitener, block)
    assert spec.depth == tap.depth + 1
    assert torch.cosine_similarity(model(images), expected).min() > 0.999
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.cosine_similarity(model(images[:8]), expected[:8]).min() > 0.98


def test_whitening_favours_what_two_views_share():
    torch.manual_seed(0)
    shared, noise = torch.randn(1, 500, 2, 4), torch.randn(2, 500, 2, 12)
    readings = torch.cat([shared + 0.05 * noise[..., :4], 3 * noise[..., 4:]], dim=-1)
    first, second = Whitener(Layer(1, mean=True), readings)(readings)
    assert torch.cosine_similarity(*readings[:, :, 1]).mean() < 0.2
    assert torch.cosine_similarity(first, second).mean() > 0.6


@pytest.mark.parametrize("method", ["nnclr", "msn", "msn-nn"])
@pytest.mark.usefixtures("narrow")
def test_a_run_stopped_in_either_stage_resumes_exactly(
    method, data, dinov2, tmp_path, signal_at, monkeypatch
):
    def fit(name):
        options = {"init": dinov2, "recipe": f"{method}-last-block", "steps": 6, "device": "cpu"}
        fewlabel.fit(data / "train", data / "labels.csv", tmp_path / name, **options)
        learnt = tmp_path / name / "learnt"
        return load_file((learnt if learnt.exists() else learnt.parent) / "model.safetensors")

    def counted(*arguments, **options):
        calls.append(arguments)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return read(*arguments, **options)

    monkeypatch.setattr("fewlabel.features.views.inference_batch_size", lambda *_: 80)
    read = ViT.pooled_tokens
    monkeypatch.setattr(ViT, "pooled_tokens", counted)
    calls, stop = [], None
    whole, needed = fit("whole"), len(calls)
    stop = needed + 3
    signal_at(2, signal.SIGTERM)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fit("broken")
    torch.testing.assert_close(fit("broken"), whole, atol=0, rtol=0)
    assert len(calls) == 2 * needed + 1  # only the batch under way was read again
    assert not (tmp_path / "broken" / "views.safetensors").exists()


def test_it_needs_fit_and_a_pretrained_vit(data, tmp_path):
    options = {"recipe": "msn-last-block", "init": None, "steps": 1}
    with pytest.raises(fewlabel.InputError, match="pretrained ViT"):
        fewlabel.fit(data / "train", data / "labels.csv", tmp_path, **options)
    with pytest.raises(fewlabel.InputError, match="Use `fit`"):
        fewlabel.pretrain(data / "train", tmp_path, **options)
