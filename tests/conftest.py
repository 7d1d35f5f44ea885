import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["ANYSIZE_CACHE"] = "off"
# Sums round differently with each thread count, and a tiny training amplifies that.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference outputs that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no shared folder beside the checkout")
    return folder


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_is_heard():
    """A shell makes its background jobs ignore SIGINT, and some tests raise it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _weights_seem_reachable(monkeypatch):
    """Else the default model would depend on the network, and on what this machine has downloaded."""
    monkeypatch.setattr("anysize.io.hub.is_reachable", lambda _: True)
