"""What a GPU would meet, as far as a CPU can show it."""

import numpy as np
import pytest
import torch
from second_device import SECOND, second_device
from trainers import gradients, trainer_for

import fewlabel
from fewlabel.models import encoder as encoder_module
from fewlabel.runtime import devices
from fewlabel.runtime.hardware import Hardware, select_hardware
from fewlabel.train.checkpoint import Position, load_checkpoint, save_checkpoint

pytestmark = pytest.mark.usefixtures("narrow")


def test_the_second_device_refuses_a_tensor_that_was_left_behind():
    with second_device():
        there = torch.ones(2).to(SECOND)
        assert (there + 1)[torch.tensor([0])].cpu().tolist() == [2]
        with pytest.raises(RuntimeError, match="same device"):
            there + torch.ones(2)


@pytest.mark.usefixtures("no_spare_time", "five_folds")
def test_the_main_commands_run_on_a_second_device(data, dinov2, tmp_path, monkeypatch):
    images, run, tuned = data / "train", tmp_path / "run", tmp_path / "tuned"
    commands = [
        lambda: fewlabel.pretrain(images, tuned, init=dinov2, steps=1, image_size=16),
        lambda: fewlabel.fit(images, data / "labels.csv", run, init=[dinov2, tuned], image_size=16),
        lambda: fewlabel.suggest(run, data / "test", n=3),
        lambda: fewlabel.audit(run, data / "test"),
        lambda: fewlabel.distill(
            run, images, tmp_path / "small", student=dinov2, steps=1, image_size=16
        ),
        lambda: fewlabel.evaluate(
            tuned, images, data / "test", protocol="finetune", epochs=1, shots=2, draws=1
        ),
        lambda: fewlabel.predict(run, data / "test"),
    ]
    for number, command in enumerate(commands):
        monkeypatch.setenv("FEWLABEL_CACHE", str(tmp_path / f"cache-{number}"))
        with second_device() as device:
            result = command()
        assert device.computed
    here = fewlabel.predict(run, data / "test", precision="float32")
    np.testing.assert_allclose(result.confidences, here.confidences, atol=1e-3)


@pytest.mark.usefixtures("five_folds")
def test_a_fit_with_time_for_every_stage_runs_on_a_second_device(
    data, dinov2, tmp_path, monkeypatch
):
    monkeypatch.setattr("fewlabel.recipes.settings.DEFAULT_START", str(dinov2))
    for name in ("COMPANION", "LARGER_ENCODER"):
        monkeypatch.setattr(f"fewlabel.index.backbones.{name}", str(dinov2))
    monkeypatch.setattr("fewlabel.index.planner._MOST_VIEWS", 48)
    options = {"budget": "99h", "set": {"max_epochs": 1}, "compile": "off", "report": False}
    with second_device():
        result = fewlabel.fit(data / "train", data / "labels.csv", tmp_path, **options)
    assert result.steps == 3 and len(result.votes) == 5


def test_a_gpu_that_is_counted_but_does_not_work_is_passed_over(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    if torch.cuda.is_available():  # elsewhere, the trial fails by itself
        monkeypatch.setattr(devices, "cuda_fault", lambda name: "no kernel image")
    assert select_hardware().device.type == "cpu"
    assert "Using the CPU, since CUDA does not work here (" in capsys.readouterr().err
    with pytest.raises(fewlabel.InputError, match="Update the driver"):
        select_hardware("cuda")


@pytest.mark.parametrize(
    ("generation", "precision"), [(6, "float32"), (7, "float16"), (8, "bfloat16")]
)
def test_each_card_gets_its_fastest_precision(generation, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 5))
    assert devices.fastest_precision(torch.device("cuda")) == precision


@pytest.mark.parametrize("method", ["msn", "nnclr"])
def test_float16_scales_the_loss_and_skips_a_step_that_overflows(method, tmp_path):
    def trainer(**machine):
        return trainer_for(method, "vit-mini/8", batch=8, machine={"bfloat16": False} | machine)

    whole, half = trainer(), trainer(float16=True)
    for each in (whole, half):
        each.find_gradients(0, 0.5)
    assert torch.cosine_similarity(gradients(whole), gradients(half), dim=0) > 0.99
    ratio = gradients(half).norm() / gradients(whole).norm()
    assert ratio == pytest.approx(half.scaler.get_scale(), rel=0.1) and ratio > 100

    half.optimizer.zero_grad()
    half.scaler.update(2.0**40)
    before = half.method.encoder.cls_token.clone()
    assert half.step(1, 0.5)["loss"].isfinite()
    assert torch.equal(half.method.encoder.cls_token, before)
    save_checkpoint(tmp_path / "checkpoint", half, Position(2))
    load_checkpoint(tmp_path / "checkpoint", resumed := trainer(float16=True))
    assert resumed.scaler.get_scale() == 2.0**39


@pytest.mark.parametrize("method", ["msn", "nnclr"])
def test_a_forward_pass_that_overflows_float16_is_taken_again_in_float32(method):
    def stepped(**machine):
        trainer = trainer_for(method, "vit-mini/8", batch=8, machine={"bfloat16": False} | machine)
        trainer.method.encoder.patch_embed.proj.weight.data *= 1e6
        return trainer, trainer.step(0, 0.5)["loss"]

    (whole, expected), (half, loss) = stepped(), stepped(float16=True)
    assert loss.isfinite() and half.hardware.float16
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(half.method.state_dict(), whole.method.state_dict())


def test_without_the_integer_operators_features_are_read_in_floats(monkeypatch):
    probe = devices._integer_products_work.__wrapped__
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        assert probe(), "this PyTorch has changed oneDNN's operators"
    monkeypatch.setattr(devices, "_integer_products_work", probe)
    monkeypatch.setattr(torch.ops, "onednn", object())
    assert not select_hardware("cpu").may_use_int8
    with pytest.raises(fewlabel.InputError, match="integer products"):
        select_hardware("cpu", "int8")


def test_a_failure_to_compile_is_said_and_training_goes_on(cli, data, tmp_path, monkeypatch):
    def refuse(graph, inputs):
        raise RuntimeError("no compiler")

    compiled = torch.compile(encoder_module._call, backend=refuse)
    monkeypatch.setattr(encoder_module, "_compiled_call", lambda: compiled)
    monkeypatch.setattr(Hardware, "can_compile", True)
    monkeypatch.setattr("fewlabel.index.planner._COMPILING_PAYS_STEPS", 1)
    words = ["pretrain", data / "test", "--steps", 1, "--set", "architecture=vit-mini/8"]
    for switch, tries in (("auto", True), ("off", False)):
        outcome = cli(*words, "--out", tmp_path / switch, "--compile", switch)
        assert outcome.status == 0 and ("without torch.compile" in outcome.err) == tries


def test_resizing_that_mps_cannot_differentiate_is_done_on_the_cpu(monkeypatch):
    def resize(grid):
        return torch.nn.functional.interpolate(grid, (3, 3), mode="bicubic", antialias=True)

    grid, places = torch.randn(1, 2, 5, 5, requires_grad=True), []
    plain = torch._C._nn._upsample_bicubic2d_aa
    monkeypatch.setattr(
        torch._C._nn,
        "_upsample_bicubic2d_aa",
        lambda x, *a: places.append(x.device) or plain(x, *a),
    )
    with second_device(), devices.ResizingOnCpu():
        resized = resize(grid.to(SECOND))
        assert resized.device == SECOND and [place.type for place in places] == ["cpu"]
        resized.sum().backward()
    torch.testing.assert_close(grid.grad, torch.autograd.grad(resize(grid).sum(), grid)[0])
