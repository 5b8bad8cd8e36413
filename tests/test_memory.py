"""Large batches on a small device, and runs whose memory does not grow."""

import gc
import weakref

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from trainers import gradients, trainer_for

import fewlabel
from fewlabel.classify.neighbours import knn_votes
from fewlabel.methods import METHODS
from fewlabel.methods.support import SupportSet
from fewlabel.models.vit import ViT
from fewlabel.runtime.hardware import Hardware
from fewlabel.train.checkpoint import Position, load_checkpoint, save_checkpoint
from fewlabel.train.trainer import Trainer


def stepped(method, architecture, settings=None, **machine):
    machine = {"bfloat16": False} | machine
    trainer = trainer_for(method, architecture, machine=machine, **settings or {})
    return trainer, trainer.find_gradients(0, 0.5)["loss"]


def assert_same_step(ours, plain, tolerance=1e-4):
    torch.testing.assert_close(ours[1], plain[1], atol=0, rtol=tolerance)
    expected = gradients(plain[0])
    assert (gradients(ours[0]) - expected).norm() < tolerance * expected.norm()
    torch.testing.assert_close(
        *(dict(each[0].method.named_buffers()) for each in (ours, plain)), atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("narrow")
def test_micro_batches_give_the_whole_batchs_gradient(method):
    several_views = {"msn": {"msn.focal_views": 2}, "nnclr": {"nnclr.small_views": 2}}.get(method)
    case = method, "vit-mini/8", several_views
    assert_same_step(stepped(*case, micro_batch=5), stepped(*case))


@pytest.mark.parametrize("method", ["msn", "ibot"])
@pytest.mark.usefixtures("narrow")
def test_no_gradient_is_lost_to_autocasts_cache(method):
    whole, parts = (stepped(method, "vit-mini/8", bfloat16=True, micro_batch=n) for n in (32, 8))
    assert_same_step(parts, whole, tolerance=0.05)


@pytest.mark.usefixtures("narrow")
def test_with_batch_norm_and_dropout_the_gradient_is_that_of_the_turns(monkeypatch):
    """Against plain autograd through all four turns at once."""

    def trainer():
        made = trainer_for("nnclr", machine={"bfloat16": False, "micro_batch": 8})
        made.method.encoder.blocks[1].append(torch.nn.Dropout(0.5))
        return made, made.find_gradients(0, 0.5)["loss"]

    def keeping_graphs(self, count, compute):
        seed, outputs = int(torch.randint(2**62, ())), []
        for start in range(0, count, 8):
            torch.manual_seed(seed + start)
            outputs.append(compute(slice(start, start + 8)))
        torch.manual_seed(seed)
        return torch.cat(outputs, dim=1)

    ours = trainer()
    monkeypatch.setattr("fewlabel.runtime.passes.Passes.run", keeping_graphs)
    assert_same_step(ours, trainer())


@pytest.mark.parametrize("architecture", ["vit-mini/8", "convnet", "test_resnet"])
def test_checkpointed_activations_change_nothing(architecture):
    case = "nnclr", architecture
    assert_same_step(stepped(*case, checkpoint_activations=True), stepped(*case), tolerance=1e-6)


def peak_saved_bytes(**machine):
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)
            storages = {each.tensor.untyped_storage() for each in alive}
            peaks.append(sum(storage.nbytes() for storage in storages))

    alive, peaks = weakref.WeakSet(), []
    with saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        stepped("nnclr", "vit-mini/2", **machine)
    return max(peaks)


def test_both_ways_keep_far_fewer_activations():
    plain = peak_saved_bytes()
    assert peak_saved_bytes(micro_batch=4) < 0.15 * plain
    assert peak_saved_bytes(checkpoint_activations=True) < 0.25 * plain


def test_a_papers_batch_is_split_to_fit_the_device(data, tmp_path, monkeypatch, capsys):
    options = {"recipe": "msn-vit-s16", "set": {"batch_size": 48}, "steps": 1}
    monkeypatch.setattr(Hardware, "memory_bytes", lambda self: 2e9)
    small = fewlabel.dry_run(data / "train", precision="float32", **options)
    assert 1 <= small.micro_batch < 16 and small.memory_bytes <= 1e9
    lighter = fewlabel.dry_run(data / "train", checkpoint_activations=True, **options)
    assert (lighter.micro_batch or 48) > small.micro_batch

    monkeypatch.setattr(Hardware, "memory_bytes", lambda self: 1)
    settings = {"batch_size": 16}
    fewlabel.pretrain(data / "train", tmp_path, init=None, steps=1, image_size=120, set=settings)
    assert "--micro-batch 4. Batch norm sees only one turn" in capsys.readouterr().err


@pytest.mark.usefixtures("narrow")
def test_running_out_of_memory_halves_the_micro_batch_and_goes_on(cli, data, tmp_path, monkeypatch):
    def greedy(self, images, keep=None):
        torch.empty(2**58 * (len(images) > 8), dtype=torch.uint8)
        return forward(self, images, keep)

    forward = ViT.forward
    monkeypatch.setattr(ViT, "forward", greedy)
    words = ["pretrain", data / "train", "--steps", 2, "--set", "architecture=vit-mini/8"]
    outcome = cli(*words, "--out", tmp_path / "halved")
    assert outcome.status == 0 and "Going on with --micro-batch" in outcome.err
    last = outcome.err.rpartition("--micro-batch ")[2].partition(".")[0]
    assert "Out of memory" not in cli(*words, "--out", tmp_path, "--micro-batch", last).err
    weights = [
        (each / "model.safetensors").read_bytes() for each in (tmp_path, tmp_path / "halved")
    ]
    assert weights[0] == weights[1]
    outcome = cli("embed", tmp_path, data / "train", "--out", tmp_path / "e.npz")
    assert outcome.status == 0  # embedding halves its batches too


@pytest.mark.usefixtures("narrow")
def test_halving_stops_where_batch_norm_needs_its_images(cli, data, tmp_path, monkeypatch):
    def greedy(self, *arguments):
        raise MemoryError

    monkeypatch.setattr(Trainer, "find_gradients", greedy)
    words = ["pretrain", data / "train", "--out", tmp_path, "--init", "none", "--steps", 1]
    outcome = cli(*words, "--micro-batch", 6)
    assert outcome.status == 1 and "Going on with --micro-batch 4." in outcome.err
    assert "with --checkpoint-activations, or" in outcome.err


def test_a_checkpoint_is_not_blamed_for_a_lack_of_memory(tmp_path, monkeypatch):
    trainer, path = trainer_for("msn"), tmp_path / "checkpoint.safetensors"
    save_checkpoint(path, trainer, Position(1))
    monkeypatch.setattr("fewlabel.train.checkpoint.load_file", lambda _: torch.empty(2**58))
    with pytest.raises(RuntimeError, match="allocate"):
        load_checkpoint(path, trainer)


def test_batch_norm_refuses_a_tiny_micro_batch(cli, data, tmp_path):
    words = ["pretrain", data / "train", "--out", tmp_path / "run", "--init", "none", "--steps", 1]
    outcome = cli(*words, "--micro-batch", 1)
    assert outcome.status == 2 and "--micro-batch 4 or more" in outcome.err
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("narrow")
def test_memory_stays_flat_over_thirty_monitored_epochs(data, tmp_path, monkeypatch):
    def counted(self, number, progress):
        if number in (10, 90):
            gc.collect()
            tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
            held.append((len(tensors), sum(tensor.numel() for tensor in tensors)))
        return step(self, number, progress)

    step, held = Trainer.step, []
    monkeypatch.setattr(Trainer, "step", counted)
    options = {"init": None, "method": "nnclr", "image_size": 16, "eval_every": 5}
    fewlabel.pretrain(data / "train", tmp_path, labels=data / "train", epochs=31, **options)
    assert held[0] == held[1]


class Largest(TorchDispatchMode):
    """The most elements that any operation made."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_searching_200_000_vectors_takes_a_bounded_peak():
    support, queries = SupportSet(200_000, 4), torch.randn(500, 4)  # 100 million similarities
    with Largest() as largest:
        support.neighbours(queries, torch.Generator())
        knn_votes(support.entries, ["a", "b"] * 100_000, queries)
    assert 200_000 < largest.elements <= 1 << 25


@pytest.mark.parametrize("way", [{}, {"top_k": 3}, {"soft_temperature": 0.1}])
def test_the_support_set_answers_alike_at_any_chunk_size(way):
    torch.manual_seed(0)
    support, queries = SupportSet(50, 8), torch.randn(23, 8)
    whole, *chunked = (
        support.neighbours(queries, torch.Generator(), chunk_similarities=chunk, **way).vectors
        for chunk in (10**6, 1, 260)
    )
    torch.testing.assert_close(chunked, [whole] * 2)
