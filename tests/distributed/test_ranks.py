import os

import pytest
import torch

from anysize.distributed.ranks import RankInfo, find_rank
from anysize.errors import InputError

MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29400}
TORCHRUN = MASTER | {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4, "RANK": 6, "LOCAL_RANK": 2}
SLURM = {"SLURM_NTASKS": 8, "SLURM_NNODES": 2, "SLURM_PROCID": 6, "SLURM_LOCALID": 2, "SLURM_NODEID": 1}
SLURM |= {"SLURM_JOB_ID": 314400, "SLURM_NODELIST": "127.0.0.[1-2]", "ENVIRONMENT": "BATCH", "SLURM_STEP_ID": 0}
TASK_A_NODE = SLURM | {"SLURM_NTASKS": 2, "SLURM_PROCID": 1, "SLURM_LOCALID": 0}
BATCH_SCRIPT = {name: value for name, value in SLURM.items() if name != "SLURM_STEP_ID"} | {"SLURM_PROCID": 0}


def rank_in(monkeypatch, variables, devices=None, nodes=None):
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
    return find_rank(devices, nodes)


@pytest.mark.parametrize(
    ("variables", "counts", "expected"),
    [
        ({}, (), RankInfo()),
        ({}, (3,), RankInfo(devices=3)),
        (TORCHRUN, (), RankInfo(6, 2, 4, 2, True, "127.0.0.1", 29400)),
        (TORCHRUN, (4, 2), RankInfo(6, 2, 4, 2, True, "127.0.0.1", 29400)),
        (TORCHRUN, (1,), RankInfo()),
        (SLURM, (), RankInfo(6, 2, 4, 2, True, "127.0.0.1", 19400)),
        (SLURM | TORCHRUN | {"SLURM_NTASKS": 2}, (), RankInfo(6, 2, 4, 2, True, "127.0.0.1", 29400)),
        (SLURM | {"SLURM_NTASKS": 7}, (), RankInfo(6, 2, 1, 7, True, "127.0.0.1", 19400)),
        (SLURM | {"SLURM_NODELIST": "gpu[03-05,09],cpu1"}, (), RankInfo(6, 2, 4, 2, True, "gpu03", 19400)),
        (SLURM | {"SLURM_JOB_NAME": "interactive"}, (), RankInfo()),
        (TASK_A_NODE, (4,), RankInfo(4, 0, 4, 2, False, "127.0.0.1", 19400)),
        (BATCH_SCRIPT, (), RankInfo()),
        (BATCH_SCRIPT, (2,), RankInfo(devices=2)),
        (MASTER | {"NODE_RANK": 1}, (4, 2), RankInfo(4, 0, 4, 2, False, "127.0.0.1", 29400)),
        (MASTER | {"NODE_RANK": 1, "LOCAL_RANK": 3}, (4, 2), RankInfo(7, 3, 4, 2, True, "127.0.0.1", 29400)),
    ],
)
def test_each_way_to_start_gives_its_rank(monkeypatch, variables, counts, expected):
    assert rank_in(monkeypatch, variables, *counts) == expected


@pytest.mark.parametrize(
    ("variables", "counts", "words"),
    [
        ({}, (0,), "devices"),
        ({}, (1, 2), "MASTER_ADDR is not set"),
        (MASTER | {"NODE_RANK": 2}, (1, 2), "NODE_RANK from 0 to 1"),
        (MASTER | {"NODE_RANK": "first"}, (1, 2), "not a number"),
        (TORCHRUN, (2,), "8 processes were started"),
    ],
)
def test_counts_that_cannot_be_met_are_refused_at_once(monkeypatch, variables, counts, words):
    with pytest.raises(InputError, match=words):
        rank_in(monkeypatch, variables, *counts)


def test_each_process_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr("anysize.plan.hardware.find_missing_kernels", lambda _: None)
    assert RankInfo(1, 1, 2).pick_device("cuda:2") == torch.device("cuda:3")
    with pytest.raises(InputError, match="fewer --devices"):
        RankInfo(0, 0, 2).pick_device("cuda:3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert RankInfo(1, 1, 2, launched=True).pick_device("auto") == torch.device("cuda:0")
