"""The same scene gives the same prediction, however its bands, its values and its pixels are stored."""

import json

import cv2
import numpy as np
import pytest
import tifffile

import anysize

TINY = {"model.backbone.widths": [8, 16], "model.head.width": 8, "augment.crop": 32, "train.batch": 4}
HEAD = {"width": 16, "box_width": 32, "mask_width": 16, "mask_convs": 1, "anchor_sizes": (16, 32), "proposals": 30}
HEAD |= {"train_proposals": 16, "regions": 16, "object_share": 0.5, "mask_regions": 4}
TINY_MASKRCNN = {"model.backbone.widths": [8, 16, 16]} | {f"model.head.{name}": value for name, value in HEAD.items()}
SIDE, PIXEL_UM = 64, 0.5
NAMES = ("DAPI", "GFP")
MODELS = {
    "semantic": ("unet-plain", 60, TINY),
    "instance": ("maskrcnn-plain", 150, TINY_MASKRCNN | {"augment.crop": 64, "train.batch": 2, "train.lr": 6e-3}),
    "keypoints": ("unet-plain", 100, TINY | {"train.lr": 1e-2}),
}


def draw_scene(seed, count=3):
    """Return a 12-bit (2, H, W) image, its ids and its (x, y) centres. The discs of the second band are no objects."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((SIDE, SIDE))
    centres = (np.array([[16, 16], [16, 48], [48, 16], [48, 48]]) + rng.integers(-4, 5, (4, 2)))[rng.permutation(4)]
    discs = [np.hypot(columns - x, rows - y) < 8 for x, y in centres]
    ids = sum(((number + 1) * disc for number, disc in enumerate(discs[:count])), np.zeros((SIDE, SIDE), int))
    signal = np.stack([cv2.GaussianBlur(1.0 * band, (0, 0), 1) for band in (ids > 0, discs[3])])
    pixels = 200 + rng.uniform(1500, 3000) * signal + rng.normal(0, 30, signal.shape)
    return pixels.round().astype(np.uint16), ids.astype(np.uint8), centres[:count]


def save(path, pixels, names=NAMES, size=(PIXEL_UM, PIXEL_UM), unit="\N{MICRO SIGN}m"):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"axes": "CYX", "Channel": {"Name": list(names)}}
    for axis, side in zip("YX", size, strict=False):
        metadata |= {f"PhysicalSize{axis}": side, f"PhysicalSize{axis}Unit": unit}
    tifffile.imwrite(path, pixels, ome=True, photometric="minisblack", metadata=metadata)
    return path


def write_data(folder, task):
    """The training files themselves differ in the order of their bands."""
    for split, seeds in (("train", range(10)), ("val", range(10, 12))):
        images, annotations = [], []
        for seed in seeds:
            pixels, ids, centres = draw_scene(seed)
            step = -1 if seed % 3 == 1 else 1
            save(folder / split / "images" / f"{seed}.tif", pixels[::step], NAMES[::step])
            images.append({"id": seed, "file_name": f"images/{seed}.tif"})
            annotations += [{"image_id": seed, "category_id": 1, "keypoints": [x, y, 2]} for x, y in centres.tolist()]
            if task != "keypoints":
                (folder / split / "masks").mkdir(exist_ok=True)
                cv2.imwrite(
                    str(folder / split / "masks" / f"{seed}.png"), ids if task == "instance" else ids.clip(0, 1)
                )
        if task == "keypoints":
            document = {
                "images": images,
                "annotations": [entry | {"id": number} for number, entry in enumerate(annotations)],
                "categories": [{"id": 1, "name": "cell", "keypoints": ["centre"]}],
            }
            (folder / split / "labels.json").write_text(json.dumps(document))
    return folder


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    task, folder = request.param, tmp_path_factory.mktemp(request.param)
    name, steps, settings = MODELS[task]
    settings = settings | {"train.validate_every": steps}
    data = write_data(folder / "data", task)
    return anysize.train(data, task=task, model=name, out=folder / "run", steps=steps, device="cpu", set=settings)


def find_centres(model, image, **options):
    """Return the (x, y) centres of what the model finds, in the pixels of `image`."""
    result = model.predict(image, **options)
    if model.plan.task == "semantic":
        return cv2.connectedComponentsWithStats((result.labels == 1).astype(np.uint8))[3][1:]
    return result.centres - 0.5 if model.plan.task == "instance" else result.points


def assert_at(found, expected, tolerance):
    assert len(found) == len(expected)
    assert np.linalg.norm(found[:, None] - expected, axis=2).min(axis=0).max() <= tolerance


@pytest.fixture(scope="module")
def reference(model, tmp_path_factory):
    pixels, _, centres = draw_scene(100)
    found = find_centres(model, save(tmp_path_factory.mktemp("scene") / "a.tif", pixels))
    assert_at(found, centres, 3)
    return found


def test_named_bands_may_come_in_any_order_and_among_others(model, reference, tmp_path):
    (dapi, gfp), _, _ = draw_scene(100)
    assert_at(find_centres(model, save(tmp_path / "a.tif", np.stack([gfp, dapi]), NAMES[::-1])), reference, 1e-3)
    more = save(tmp_path / "b.tif", np.stack([gfp.T, gfp, dapi]), ("mCherry", "gfp", "dapi"))
    assert_at(find_centres(model, more), reference, 1e-3)


@pytest.mark.parametrize(
    ("dtype", "gains", "offset"),
    [("u2", (16, 16), 0), ("u2", (5, 0.5), 1000), ("f4", (1 / 4095,) * 2, 0), ("u1", (1 / 16,) * 2, 0)],
    ids=["16 bits", "other exposures", "0 to 1", "8 bits"],
)
def test_the_intensity_scale_does_not_matter(model, reference, tmp_path, dtype, gains, offset):
    pixels = (draw_scene(100)[0] * np.reshape(gains, (2, 1, 1)) + offset).astype(dtype)
    assert_at(find_centres(model, save(tmp_path / "a.tif", pixels)), reference, 0.3)


@pytest.mark.parametrize("factors", [(4, 4), (0.375, 0.375), (1, 3)], ids=["finer", "coarser", "not square"])
def test_resampling_with_the_pixel_size_does_not_matter(model, reference, tmp_path, factors):
    method = cv2.INTER_AREA if factors[0] < 1 else cv2.INTER_LINEAR
    pixels = np.stack([cv2.resize(band, None, None, *factors[::-1], method) for band in draw_scene(100)[0]])
    path = save(tmp_path / "a.tif", pixels, size=[1000 * PIXEL_UM / factor for factor in factors], unit="nm")
    assert_at((find_centres(model, path) + 0.5) / factors[::-1] - 0.5, reference, 1.5)


def test_an_array_takes_its_pixel_size_and_bands_from_the_options(model, reference):
    pixels = np.dstack([cv2.resize(band, None, None, 4, 4) for band in draw_scene(100)[0][::-1]])
    assert_at((find_centres(model, pixels, pixel_size="0.125um", bands="2,1") + 0.5) / 4 - 0.5, reference, 1.5)


def test_an_undeclared_fill_value_changes_nothing_elsewhere(model, reference, tmp_path):
    pixels = draw_scene(100)[0].astype(np.float32)
    pixels[:, :3], pixels[0, 31:33, 28:36] = -9999, -3.4028235e38
    assert_at(find_centres(model, save(tmp_path / "a.tif", pixels)), reference, 0.7)


@pytest.mark.parametrize("gain", [1, 16])
def test_an_empty_field_stays_empty(model, tmp_path, gain):
    shading = 60 * np.linspace(0, 1, SIDE)
    pixels = gain * (np.random.default_rng(0).normal(200, 30, (2, SIDE, SIDE)) + shading).astype(np.uint16)
    assert len(find_centres(model, save(tmp_path / "a.tif", pixels))) == 0
