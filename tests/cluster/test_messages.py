import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from anysize.cluster.group import Group
from anysize.cluster.messages import decode, encode
from anysize.errors import InputError
from anysize.geometry import Window
from anysize.io.atomic import write_text


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(120.0).view(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)[1],
        torch.arange(6).view(2, 3).bfloat16().T,
        torch.tensor(3),
        torch.zeros(0, 4, dtype=torch.bool),
    ],
)
def test_a_tensor_keeps_its_values_type_and_layout(tensor):
    torch.testing.assert_close(decode(encode(tensor)), tensor, rtol=0, atol=0, check_stride=True)


def test_data_comes_back_as_it_went():
    plain = {"path": Path("é/a.png"), "window": Window(1, 2, 3, 4), "number": np.float32(0.1), "set": {1, None}}
    back, array, error = decode(encode((plain, np.eye(3, dtype=">u2")[:, ::2], InputError("a", "b", Path("c")))))
    assert back == plain and [*map(type, back.values())] == [*map(type, plain.values())]
    assert array.tolist() == [[1, 0], [0, 0], [0, 1]] and array.flags.writeable and str(error) == "c: a. b"


@pytest.mark.parametrize("code", [print, write_text, Group, Path])
def test_functions_and_other_classes_are_refused(code):
    with pytest.raises(pickle.UnpicklingError):
        decode(pickle.dumps(code))
