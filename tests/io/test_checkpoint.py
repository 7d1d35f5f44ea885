import argparse
import contextlib
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from anysize.errors import InputError
from anysize.io.checkpoint import Placeholder, read_checkpoint

FORMATS = pytest.mark.parametrize("zipped", [True, False])


def save(content, path, zipped=True):
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    return path


def tensors():
    base = torch.arange(24.0).reshape(4, 6)
    kinds = (torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)
    return OrderedDict(
        base=base,
        view=base[1:, ::2].T,
        scalar=torch.tensor(7),
        empty=torch.zeros(0, 3),
        parameter=torch.nn.Parameter(base * 2),
        **{str(kind): base.to(kind) for kind in kinds},
    )


@FORMATS
def test_tensors_are_read_as_torch_saved_them(tmp_path, zipped):
    saved = tensors()
    read = read_checkpoint(save({"state_dict": saved}, tmp_path / "modèle.pth", zipped))["state_dict"]
    assert list(read) == list(saved)
    for name, tensor in saved.items():
        assert read[name].dtype == tensor.dtype
        assert torch.equal(read[name], tensor)


def test_safetensors_are_known_by_content(tmp_path):
    save_file({"w": torch.ones(2, 3)}, tmp_path / "weights.bin")
    assert torch.equal(read_checkpoint(tmp_path / "weights.bin")["w"], torch.ones(2, 3))


@FORMATS
def test_plain_data_and_arrays_are_kept_and_other_objects_are_inert(tmp_path, zipped):
    palette = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    meta = {"names": ("forêt", "水"), "palette": palette, "best": np.float32(0.5), "text": np.array(["a", "bc"])}
    foreign = {"args": argparse.Namespace(lr=1), "path": Path("x"), "objects": np.array([{}, None]), "f": len}
    read = read_checkpoint(save(meta | foreign, tmp_path / "a.pth", zipped))
    assert read["names"] == ("forêt", "水")
    assert read["palette"].tolist() == palette.tolist()
    assert (read["best"], read["text"].tolist(), read["objects"].size) == (0.5, ["a", "bc"], 0)
    assert isinstance(read["args"], Placeholder)
    assert isinstance(read["path"], Placeholder)


@FORMATS
def test_pickled_calls_are_not_made(tmp_path, zipped):
    class MakesAFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "made",)

    read = read_checkpoint(save({"hook": MakesAFile(), "w": torch.ones(1)}, tmp_path / "a.pth", zipped))
    assert read["w"].item() == 1
    assert not (tmp_path / "made").exists()


@FORMATS
@given(share=st.floats(0, 0.999), byte=st.integers(0, 255))
def test_damage_never_gives_a_traceback(tmp_path_factory, zipped, share, byte):
    path = save(tensors(), tmp_path_factory.mktemp("damage") / "a.pth", zipped)
    data = path.read_bytes()
    cut = int(len(data) * share)
    path.write_bytes(data[:cut])
    with pytest.raises(InputError, match=r"a\.pth"):
        read_checkpoint(path)
    path.write_bytes(data[:cut] + bytes([byte]) + data[cut + 1 :])
    with contextlib.suppress(InputError):
        read_checkpoint(path)


def test_other_files_are_named_for_what_they_are(tmp_path):
    (tmp_path / "lfs").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "page").write_text("<html>Not found</html>")
    (tmp_path / "pickle").write_bytes(pickle.dumps({"a": 1}))
    save(torch.nn.Linear(1, 1), tmp_path / "module")
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr("model.pth", "x")
    causes = {"lfs": "LFS", "page": "not a PyTorch", "pickle": "plain pickle", "module": "state_dict", "zip": "Unpack"}
    for name, cause in (causes | {"absent": "cannot be read"}).items():
        with pytest.raises(InputError, match=cause):
            read_checkpoint(tmp_path / name)
