"""An estimate of ImageNet on 8 and 64 GPUs, from counted FLOPs and bytes. No GPU is used.

python benchmarks/cluster.py [--teraflops T] [--node-gigabytes G] [--network-gigabytes G]
torchrun --nproc-per-node 2 benchmarks/cluster.py --check

--check counts the bytes that two real processes exchange in a step, beside the formula's.
"""

import argparse

import numpy as np
import torch.distributed as dist
from common import report
from torch import nn

from fewlabel.data.images.source import DecodedImages
from fewlabel.methods.base import Setup
from fewlabel.models.architectures import named_spec
from fewlabel.recipes.build import build_trainer, random_start
from fewlabel.recipes.cost import Cost, count_cost
from fewlabel.recipes.recipe import Recipe, complete_recipe, stated_settings
from fewlabel.runtime.distributed import run_together
from fewlabel.runtime.hardware import select_hardware

IMAGENET, GPUS_A_NODE = 1_281_167, 8
RECIPES = ("msn-vit-s16", "nnclr-resnet50")


def counted(name: str, batch_size: int | None = None) -> tuple[Recipe, Cost, int, int]:
    """A recipe, its cost, and the bytes and calls of a step's all-reduces."""
    recipe = complete_recipe(stated_settings(name, {}), method=None, from_scratch=True)
    size, batch_size = recipe.image_size, batch_size or recipe.batch_size
    setup = Setup(size, batch_size, IMAGENET, recipe.augment)
    cost = count_cost(
        recipe, named_spec(recipe.architecture, image_size=size), setup, bfloat16=True
    )
    encoder = random_start(recipe.architecture, image_size=size, seed=0).encoder
    channels = [m.num_features for m in encoder.modules() if isinstance(m, nn.BatchNorm2d)]
    passes, searches = len(cost.pass_bytes), recipe.method == "nnclr"
    # Batch norm sends three float64 a channel forward, and two float32 back.
    sent = 4 * cost.trained_parameters + cost.gathered_bytes + passes * 32 * sum(channels)
    calls = 1 + passes * (1 + 2 * len(channels)) + searches
    return recipe, cost, sent + searches * 16 * batch_size, calls


def check(name: str) -> None:
    recipe, _, sent, calls = counted(name, batch_size=4)
    images = DecodedImages(np.zeros((4, 224, 224, 3), np.uint8), np.full((4, 2), 224))
    start = random_start(recipe.architecture, image_size=224, seed=0)
    hardware = select_hardware("cpu", "float32")
    trainer = build_trainer(recipe, start, images, batch_size=4, hardware=hardware, seed=0)
    all_reduce, sizes = dist.all_reduce, []

    def watched(tensor, group):
        sizes.append(tensor.nbytes)
        return all_reduce(tensor, group=group)

    dist.all_reduce = watched
    trainer.step(0, 0.5)
    dist.all_reduce = all_reduce
    report(recipe=name, bytes=sum(sizes), formula_bytes=sent, calls=len(sizes), formula_calls=calls)
    if (sum(sizes), len(sizes)) != (sent, calls):
        raise SystemExit("The formula is wrong.")


def estimate(name: str, args: argparse.Namespace) -> None:
    recipe, cost, sent, calls = counted(name)
    batch, steps = recipe.batch_size, recipe.epochs * (IMAGENET // recipe.batch_size)
    search = 0
    if recipe.method == "nnclr":  # shared out like the encoder, though it comes after the heads
        settings = recipe.method_settings
        search = 2 * 2 * settings.max_queue_size * settings.projector[-1]
    shared = (cost.encoder_flops_per_image + search) * batch
    repeated = cost.flops_per_image * batch - shared
    for gpus in (8, 64):
        rate = args.node_gigabytes if gpus <= GPUS_A_NODE else args.network_gigabytes
        compute = (shared / gpus + repeated) / (args.teraflops * 1e12)
        exchange = 2 * (gpus - 1) / gpus * sent / (rate * 1e9) + calls * args.microseconds * 1e-6
        report(
            recipe=name,
            gpus=gpus,
            steps=steps,
            shared_teraflops=round(shared / 1e12, 1),
            repeated_teraflops=round(repeated / 1e12, 2),
            exchanged_megabytes=round(sent / 1e6),
            calls=calls,
            gigabytes_a_gpu=round(cost.memory_bytes(processes=gpus) / 1e9, 1),
            compute_milliseconds=round(1000 * compute),
            exchange_milliseconds=round(1000 * exchange),
            hours=round(steps * (compute + exchange) / 3600, 1),
            images_a_second_a_gpu=round(batch / gpus / (compute + exchange)),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--teraflops", type=float, default=100, help="that one GPU sustains")
    parser.add_argument("--node-gigabytes", type=float, default=150, help="a second, in a node")
    parser.add_argument("--network-gigabytes", type=float, default=20, help="between nodes")
    parser.add_argument("--microseconds", type=float, default=50, help="for each all-reduce")
    args = parser.parse_args()
    for name in RECIPES:
        run_together(lambda name=name: check(name), name) if args.check else estimate(name, args)


if __name__ == "__main__":
    main()
