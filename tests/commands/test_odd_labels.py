"""Labels that are out of the ordinary go all the way through training."""

import numpy as np
from PIL import Image

import anysize
from drawn import TINY
from fixtures_data import SIZE, picture, save, truth, write_set


def trained(data, out):
    model = anysize.train(data, model="unet-plain", set=TINY, steps=3, out=out)
    assert all(weights.isfinite().all() for weights in model.network.state_dict().values())
    return model


def test_masks_that_are_all_unlabelled_train(tmp_path):
    data = tmp_path / "data"
    write_set(data / "train", lambda number: np.full(SIZE, 255, np.uint8) if number else truth(0), count=6)
    write_set(data / "val", count=1)
    assert trained(data, tmp_path / "run").plan.labels.ignore == (255,)


def test_masks_in_parts_train_and_keep_their_value(tmp_path):
    data = write_set(tmp_path / "data", lambda number: np.uint8(255) * (truth(number) == 1))
    save(data / "masks/0_mask_2.png", np.uint8(255) * (truth(0) == 2))
    for path in data.glob("masks/?.png"):
        path.rename(path.with_stem(f"{path.stem}_mask"))
    model = trained(data, tmp_path / "run")
    assert [entry.value for entry in model.plan.labels.classes] == [0, 255]
    assert anysize.evaluate(model.folder, data, split="all").images == 5
    assert set(np.unique(model.predict(Image.fromarray(picture(9))).labels)) <= {0, 255}
