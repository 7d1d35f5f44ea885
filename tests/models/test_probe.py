"""Finding the sizes that a module accepts."""

import copy
import json
import random
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import own_networks as own
from anysize import InputError, probe

NETWORKS = Path(own.__file__)


def marked(mark):
    """The number of the line that ends with this comment."""
    return next(
        number for number, line in enumerate(NETWORKS.read_text().splitlines(), 1) if line.endswith(f"# {mark}")
    )


def with_few_tokens(x):
    return (x.flatten(2) + torch.zeros(100_000)[: x.shape[2] * x.shape[3]]).view(x.shape)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (own.UNet, {"multiple": [4, 4], "minimum": [4, 4], "fixed": None, "output_stride": 1, "tensors": "fake"}),
        (partial(own.UNet, 37, depth=5), {"multiple": [32, 32], "channels": 37}),
        (own.Transformer, {"fixed": [384, 384], "output_stride": 1}),
        (partial(own.Transformer, 12, 20, 14), {"fixed": [168, 280]}),
        (partial(own.Transformer, 13, 5, 8), {"fixed": [104, 40]}),
        (own.discriminator, {"multiple": [1, 1], "minimum": [48, 48], "output_stride": 16, "margin": [32, 32]}),
        (own.Flattening, {"fixed": [32, 32], "channels": 1, "output_stride": None}),
        (partial(own.Flattening, 35), {"fixed": [32, 40]}),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 3)), {"fixed": [28, 28], "channels": 1}),
        (lambda: nn.Sequential(nn.Conv2d(3, 2, 2, 2), nn.LayerNorm([2, 21, 33])), {"fixed": [42, 66]}),
        (own.Insisting, {"fixed": [90, 170]}),
        (own.whole_table, {"fixed": [56, 88]}),
        (own.cut_table, {"fixed": None, "maximum": [320, 400]}),
        (partial(own.Function, with_few_tokens), {"maximum": [316, 316]}),
        (partial(own.looked_up, 300), {"maximum": [None, 300]}),
        (partial(own.looked_up, 5000), {"maximum": [5000, 5000]}),
        (lambda: nn.Sequential(nn.PixelUnshuffle(6), nn.Conv2d(144, 2, 1)), {"multiple": [6, 6], "channels": 4}),
        (own.square, {"square": True, "multiple": [8, 8]}),
        (own.Unpadded, {"multiple": [4, 4], "minimum": [28, 28], "margin": [24, 24], "output_stride": 1}),
        (own.with_values, {"multiple": [4, 4], "tensors": "real"}),
        *((partial(own.hourglass, factor), {"multiple": [factor] * 2}) for factor in (8, 13, 14, 256)),
        *((partial(own.pooled_and_added, factor), {"multiple": [factor] * 2}) for factor in (11, 48, 224)),
        (partial(own.pooled_and_added, (4, 16)), {"multiple": [4, 16]}),
        (partial(own.Checking, lambda h, w: h % 48 == 0 and w % 20 == 0), {"multiple": [48, 20]}),
        (partial(own.Checking, lambda h, w: h % 8 == w % 8 == 1), {"multiple": [8, 8], "offset": [1, 1]}),
        (partial(own.Checking, lambda h, w: h == 32), {"fixed": None, "maximum": [32, None]}),
        (partial(own.Checking, lambda h, w: min(h, w) >= 600), {"minimum": [600, 600], "multiple": [1, 1]}),
        (lambda: nn.Conv2d(3, 2, 3, (2, 1), 1), {"output_stride": [2, 1]}),
        (lambda: nn.Upsample(scale_factor=4), {"output_stride": 0.25}),
        (lambda: nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.InstanceNorm2d(2)), {"minimum": [16, 16]}),
        (partial(own.Function, lambda x: x.permute(0, 2, 3, 1)), {"output_stride": 1, "output_channels": 2}),
        (partial(own.Function, lambda x: {"logits": x.mean((2, 3)), "map": x[..., ::2, ::2]}), {"output_stride": 2}),
        (
            partial(own.Function, lambda x: F.interpolate(F.avg_pool2d(x, 14), x.shape[2:])),
            {"multiple": [1, 1], "minimum": [14, 14], "downsampling": [14, 14]},
        ),
        (lambda: nn.Sequential(nn.LazyConv2d(2, 1), own.Function(torch.relu, 2)), {"multiple": [1, 1]}),
    ],
)
def test_contracts(build, expected):
    found = json.loads(json.dumps(probe(build()).as_json()))
    assert {key: found[key] for key in expected} == expected


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from([2, 3]), st.sampled_from([1, 2]), st.booleans()), min_size=1, max_size=3))
def test_a_contract_is_what_real_tensors_show(stages):
    def down_and_up(x, stages):
        if not stages:
            return x
        *factors, joined = stages[0]
        coarse = F.interpolate(down_and_up(F.max_pool2d(x, factors), stages[1:]), scale_factor=tuple(factors))
        return torch.cat([coarse, x], 1) if joined else coarse

    def works(size):
        try:
            return net(torch.zeros(1, 3, *size)).shape[2:] == size
        except RuntimeError:
            return False

    net = own.Function(partial(down_and_up, stages=stages))
    contract = probe(net).contract
    sizes = [size for length in range(1, 60) for size in ((length, 8), (216, length))]
    assert [contract.accepts(size) for size in sizes] == [works(size) for size in sizes]


@pytest.mark.parametrize(
    ("factory", "size", "module", "mark", "cause", "shape", "nearest"),
    [
        ("UNet", "1242x2208", "ups.0", "skip", "skip connection", [1, 4, 620, 1104], [[1240, 2208], [1244, 2208]]),
        ("Transformer", 512, "Transformer", "table", "position table", [1, 1025, 8], [[384, 384]]),
        ("discriminator", 28, "8", "kernel", "kernel larger than its input", [1, 4, 1, 1], [[48, 48]]),
        ("Flattening", 64, "Flattening", "flatten", "linear layer after flattening", [1, 3, 13, 13], [[32, 32]]),
        ("Flattening", 52, "Flattening", "flatten", "linear layer after flattening", [1, 3, 10, 10], [[32, 32]]),
        ("Insisting", 64, "Insisting", "check", "explicit check", None, [[90, 170]]),
        ("hourglass", 100, "0", "rounds", "output size", [1, 2, 96, 96], [[96, 96], [104, 104]]),
    ],
)
def test_a_failure_is_placed_in_the_users_code(factory, size, module, mark, cause, shape, nearest):
    result = probe(f"{NETWORKS}:{factory}", size=size)
    failure = result.failure
    assert (failure["module"], Path(failure["file"]), failure["line"]) == (module, NETWORKS, marked(mark))
    assert (failure["cause"], failure["nearest"]) == (cause, nearest)
    assert shape is None or shape in failure["shapes"]
    assert f"own_networks.py:{marked(mark)}" in str(result)


def test_a_huge_size_needs_no_memory():
    assert probe(own.UNet(), size=(100_000, 200_000)).failure is None
    assert probe(own.UNet(), size=(100_001, 200_000)).failure["cause"] == "skip connection"
    assert probe(own.with_values(), size=(100_001, 200_000)).failure["cause"] == "skip connection"


@pytest.mark.parametrize("needs_values", [False, True])
def test_the_module_and_the_random_state_are_left_alone(needs_values):
    @lru_cache
    def ramp(width):
        return torch.arange(width)

    class Restless(own.UNet):
        def forward(self, x):
            self.seen.append(x.shape)
            self.last_input = x
            self.calls += 1
            noise = random.random() + np.random.rand() + torch.rand(()) + (float(x.sum()) if needs_values else 0)
            return super().forward(x + ramp(x.shape[3]) + noise)

    net = Restless()
    net.seen = []
    net.register_buffer("calls", torch.zeros(()))
    net.ups[0].eval()
    weights, modes = copy.deepcopy(net.state_dict()), [part.training for part in net.modules()]

    def random_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = random_states()
    probe(net, size=33)
    assert random_states() == before
    assert [part.training for part in net.modules()] == modes
    assert all(torch.equal(value, weights[name]) for name, value in net.state_dict().items())
    assert (net.seen, hasattr(net, "last_input"), ramp(256).is_meta) == ([], False, False)


BLOCKS = "from torch import nn\nprint('noise')\ndef block(): return nn.Conv2d({}, 2, 1)\n"


@pytest.mark.parametrize(
    ("statement", "package", "channels"),
    [
        ("from blocks import block", False, 5),
        ("from blocks import block", False, 6),
        ("from .blocks import block", False, 7),
        ("from .blocks import block", True, 8),
        ("from nets.blocks import block", True, 9),
    ],
)
def test_a_file_imports_its_own_neighbours_and_prints_to_stderr(tmp_path, capfd, statement, package, channels):
    folder = tmp_path / "my work" / "nets"
    folder.mkdir(parents=True)
    (folder / "blocks.py").write_text(BLOCKS.format(channels))
    script = "import argparse, os\nargparse.ArgumentParser().parse_args()\nos.write(1, b'raw')\nnet = block()"
    (folder / "net.py").write_text(f"{statement}\n{script}", "utf-8-sig")
    if package:
        (folder / "__init__.py").write_text("from .net import block")
    assert probe(f"{folder / 'net.py'}:net").channels == channels
    printed = capfd.readouterr()
    assert (printed.out, "noise" in printed.err) == ("", True)
    assert not (folder / "__pycache__").exists()


@pytest.mark.parametrize(
    ("text", "factory", "options", "message"),
    [
        (None, ":Net", {}, "is not a file"),
        ("def build(): pass", ":biuld", {}, "Did you mean 'build'"),
        ("def build(): pass", "", {}, "needs :FACTORY.*build"),
        ("def build(): return 3", ":build", {}, "not a torch.nn.Module"),
        ("def build(classes): pass", ":build", {}, "no arguments.*classes"),
        ("\ndef build(): 1 / 0", ":build", {}, r"net.py:2 with ZeroDivisionError"),
        ("import no_such_package", ":Net", {}, "No module named 'no_such_package'"),
        ("def (", ":Net", {}, "SyntaxError"),
        ("raise SystemExit(3)", ":Net", {}, "SystemExit"),
        ("import torch\nnet = torch.nn.Bilinear(2, 2, 2)", ":net", {}, "runs at no size.*input2"),
        ("import torch\nnet = torch.nn.Conv3d(1, 2, 3)", ":net", {}, "volumes"),
        ("import torch\nnet = torch.nn.Conv2d(1, 2, 3)", ":net", {"channels": 3}, "no size.*--channels"),
        ("", ":Net", {"size": "big"}, "N or HxW"),
        ("", ":Net", {"size": 0}, "N or HxW"),
    ],
)
def test_bad_sources_are_input_errors(tmp_path, text, factory, options, message):
    if text is not None:
        (tmp_path / "net.py").write_text(text)
    with pytest.raises(InputError, match=message):
        probe(f"{tmp_path / 'net.py'}{factory}", **options)
