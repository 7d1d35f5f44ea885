"""The plans for several GPUs and budgets, each with its memory counted on the meta device.

    python benchmarks/device_plans.py DATA [DATA ...]

No GPU is needed: each card is only described. Unlike the planner, which counts the forward pass of two crops, this
counts two whole steps of the planned batch, with the backward pass and Adam.
"""

import sys
from contextlib import nullcontext
from itertools import accumulate
from unittest.mock import patch

import torch

import anysize
from anysize.models.network import build_network
from anysize.ops.allocations import record_allocations
from anysize.plan import hardware, planner
from anysize.plan.plan import Plan
from anysize.plan.request import Recipe, Request
from anysize.plan.rules.base import ComputeBudget
from anysize.plan.step_cost import _FusedAttention

CARDS = {
    "GTX 1650, 4 GB": ("cuda", 4, 2_800),
    "RTX 4060, 8 GB": ("cuda", 8, 28_000),
    "RTX 3060, 12 GB": ("cuda", 12, 25_000),
    "RTX 4090, 24 GB": ("cuda", 24, 160_000),
    "M1, 8 GB": ("mps", 8, 2_000),
    "M2 Pro, 16 GB": ("mps", 16, 5_000),
}
"""The memory in GiB, and about the GFLOP/s that the makers state for the precision that anysize uses."""
DESKTOP_BYTES = 0.8e9
"""What the desktop and CUDA's context are assumed to take of a card."""


def count_usable_gigabytes(kind: str, size: int) -> float:
    total = size * 2**30
    with (
        patch("torch.cuda.mem_get_info", return_value=(total - DESKTOP_BYTES, total)),
        patch("torch.cuda.memory_reserved", return_value=0),
        patch("psutil.virtual_memory") as memory,
    ):
        memory.return_value.total = total
        return hardware.measure_usable_bytes(torch.device(kind)) / 1e9


def count_peak_gigabytes(plan: Plan, kind: str) -> float:
    with torch.device("meta"):
        network = build_network(plan.model, plan.input.channels, plan.get_task().method.channels(plan.labels))
    if not plan.train.backbone_lr:
        network.backbone.requires_grad_(False)
    network.backbone.set_checkpointing(plan.train.checkpointing)
    optimiser = torch.optim.AdamW(network.parameters(), foreach=False)

    def take_two_steps() -> None:
        for _ in range(2):
            images = torch.empty(plan.train.batch, plan.input.channels, *plan.augment.crop, device="meta")
            network.train().dry_run(images).backward()
            optimiser.step()  # The gradients are kept, as they are while batches accumulate.

    with _FusedAttention() if kind == "cuda" else nullcontext():
        recorder, _ = record_allocations(network, take_two_steps)
    weights = sum(weight.nbytes for weight in network.parameters())
    return (weights + max(accumulate(allocation.size for allocation in recorder.allocations))) / 1e9


def main() -> None:
    for data in sys.argv[1:]:
        dataset = anysize.check(data).dataset
        print(f"\n{data}\n\n| Device | Minutes | Model | Crop | Batch | Counted GB | Usable GB |\n{'|---' * 7}|")
        for name, (kind, size, gflops) in CARDS.items():
            for minutes in (10, 480):
                budget = ComputeBudget(kind, count_usable_gigabytes(kind, size), gflops, minutes)
                with patch.object(planner, "measure_budget", return_value=budget):
                    request = Request(Recipe({"data": {"path": data}}), {"train": {"minutes": minutes}})
                    plan = planner.make_plan(request, dataset)
                train, peak = plan.train, count_peak_gigabytes(plan, kind)
                model = plan.model.name + (
                    ", frozen" if train.cache else ", checkpointed" if train.checkpointing else ""
                )
                batch = f"{train.batch}" + (f" x {train.accumulate}" if train.accumulate > 1 else "")
                crop = "x".join(map(str, plan.augment.crop))
                print(f"| {name} | {minutes} | {model} | {crop} | {batch} | {peak:.1f} | {budget.gigabytes:.1f} |")
                assert peak <= budget.gigabytes


if __name__ == "__main__":
    main()
