"""Each optimisation against its plain version. A GPU's run on the CPU too, where they can."""

import pytest
import torch
from trainers import batch_for, gradients, pixels, trainer_for

from fewlabel.augment.views import Augmentation, ViewSpec, draw_views
from fewlabel.classify.neighbours import nearest
from fewlabel.methods import METHODS
from fewlabel.models import encoder as encoder_module
from fewlabel.train import batches

on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
FLOAT32 = {"bfloat16": False}


def cosine(a, b):
    return torch.cosine_similarity(a.cpu(), b.cpu(), dim=-1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_cuda)])
def test_images_held_on_the_device_give_the_same_views(device, monkeypatch):
    views = []
    for room in (0, 1e9):
        monkeypatch.setattr(batches, "spare_bytes", lambda device, room=room: room)
        trainer = trainer_for("msn", device=device)
        views.append(pixels(batch_for(trainer).views[0]))
        assert (trainer.batches._resident is not None) == bool(room)
    assert torch.equal(*views)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_cuda)])
def test_compiled_blocks_give_the_same_gradients(device, monkeypatch):
    if device == "cpu":  # tracing alone: a C++ compiler would take a minute
        traced = torch.compile(encoder_module._call, backend="eager", fullgraph=True)
        monkeypatch.setattr(encoder_module, "_compiled_call", lambda: traced)
    found = []
    for compiles in (False, True):
        trainer = trainer_for("msn", "vit-mini/4", device, machine=FLOAT32 | {"compiles": compiles})
        trainer.find_gradients(0, 0.5)
        found.append(gradients(trainer))
    assert cosine(*found) > 0.9999


@on_cuda
@pytest.mark.parametrize("method", METHODS)
def test_a_step_never_waits_for_the_gpu(method):
    trainer = trainer_for(method, "vit-mini/4", "cuda")
    trainer.step(0, 0.5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = trainer.step(1, 0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["loss"].isfinite()


@pytest.mark.parametrize("method", ["msn", "nnclr"])
def test_a_step_reads_no_value_back(method):
    """Meta tensors hold no values, so whatever would make the host wait for a GPU raises."""
    machine = FLOAT32 | {"device": torch.device("meta")}
    trainer = trainer_for(method, "vit-mini/4", machine=machine, **{"optimizer.name": "lars"})
    assert trainer.step(0, 0.5)["loss"].is_meta


@on_cuda
@pytest.mark.parametrize("method", ["msn", "nnclr"])
def test_a_gpu_finds_the_cpus_gradients(method):
    found = []
    for device in ("cpu", "cuda"):
        trainer = trainer_for(method, "vit-mini/4", device, machine=FLOAT32)
        trainer.find_gradients(0, 0.5)
        found.append(gradients(trainer))
    assert cosine(*found) > 0.999


def test_views_drawn_together_equal_views_drawn_apart():
    images, shapes, rows = torch.rand(5, 3, 24, 24), torch.full((5, 2), 24), torch.arange(5)

    def views(*counts):
        specs = [ViewSpec(8, Augmentation(solarize=0.5), count) for count in counts]
        draws = draw_views(specs, 5, torch.Generator().manual_seed(0))
        return torch.cat([draw.render(images, shapes, rows) for draw in draws])

    torch.testing.assert_close(views(3), views(1, 1, 1))


def test_neighbours_found_by_groups_are_the_nearest():
    vectors = torch.randn(1003, 5, generator=torch.Generator().manual_seed(0))
    expected = (vectors @ vectors.T).fill_diagonal_(-torch.inf).topk(7, dim=1)
    assert torch.equal(nearest(vectors, k=7)[1], expected.indices)
