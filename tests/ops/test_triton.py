import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from anysize.ops import transformer

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="no Triton")


@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_kernels_agree_with_their_references_and_compile_without_a_gpu(mode, tmp_path):
    settings = {"TRITON_INTERPRET": str(int(mode == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    command = sys.executable, Path(__file__).with_name("triton_cases.py"), mode
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_every_kernel_passes_its_own_check_on_the_gpu():
    for kernels in (transformer.DEFORMABLE_KERNELS, transformer.ADD_SCORES_KERNELS, transformer.BEST_SCORES_KERNELS):
        assert kernels.choose(torch.zeros(1, device="cuda")) is not None
