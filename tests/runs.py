"""A quick run of each kind, and what the tests of interruptions and of several processes ask of one."""

import torch
from safetensors.torch import load_file

import anysize
from anysize.training import run
from dots import write_dots
from drawn import TINY, write_discs
from maskrcnn_kit import TINY as TINY_MASKRCNN
from maskrcnn_kit import write_boxes

_ADVERSARIAL = {"train.adversarial": True, "train.batch": 1, "augment.class_centred": 0}
_DOUBTFUL = {"instance.min_score": 0.001, "model.head.min_score": 0.001, "model.head.max_objects": 4}
KINDS = {
    "semantic": ("unet-plain", TINY),
    "keypoints": ("unet-plain", TINY | {"data.scale": 1, "keypoints.threshold": 0.001}),
    "adversarial": ("maskrcnn-plain", TINY_MASKRCNN | _ADVERSARIAL | _DOUBTFUL),
}


MINING = {"augment.region_centred": 0.3, "augment.hard_negatives": 0.25, "augment.crop": 16, "train.batch": 16}
MINING |= {"train.optimizer": "sgd", "train.lr": 0.1, "train.validate_every": 9}
PREDICTING = {"tile": 48, "stride": 32}


def write_data(folder):
    """Data of each kind in a folder of its name. Of the two training images with boxes, one has no object."""
    write_discs(folder / "semantic", counts=(8, 21))
    write_dots(folder / "keypoints", [(70 + 3 * step, 101 - step) for step in range(7)])
    write_boxes(folder / "adversarial", images=2, empty=[0])
    return folder


def train(kind, data, out, set=None, steps=4, **options):
    model, settings = KINDS[kind]
    settings = settings | {"train.validate_every": 2} | (set or {})
    return anysize.train(data / kind, out=out, model=model, pretrained=False, steps=steps, set=settings, **options)


def assert_same_run(first, second):
    """To the bit: the last weights with their optimisers, the best weights, and every score."""

    def essence(folder):
        tensors, plan, state = run.read_checkpoint(folder)
        models = [load_file(model / "weights.safetensors") for model in (folder, folder / run.LAST_FOLDER)]
        assert state.finished and (folder / run.REPORT_FILE).exists() and anysize.load(folder).plan == plan
        curves = [[(point.step, point.value) for point in points] for points in (state.losses, state.validations)]
        return [tensors, *models], curves

    (tensors, curves), (other_tensors, other_curves) = essence(first), essence(second)
    torch.testing.assert_close(tensors, other_tensors, rtol=0, atol=0)
    assert curves == other_curves
