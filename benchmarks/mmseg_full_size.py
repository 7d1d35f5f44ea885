"""Peak memory and time of three published models at full size, with random weights. Linux or macOS.

    python benchmarks/mmseg_full_size.py CONFIGS [swin] [beit] [mae] [--shrink N]

CONFIGS is mmsegmentation 1.2.2's configs folder (see mmseg_configs.py). Each measured command is a process of its own.
    swin  Mask2Former Swin-B, 150 classes: predict 3648x5472 with tile 1366x2048 and stride 1141x1712, no Resize
    beit  Mask2Former BEiT-B, 150 classes: predict 3648x5472 with tile 896 and stride 640, after Resize (896, 3584)
    mae   UPerNet MAE-B, the 512 config edited to 384: a training step on 384x384 TIFFs with three-channel masks, its
          validation, and an evaluation with TTA, all in half precision (bf16 on a CPU)
"""

import argparse
import multiprocessing
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from measuring import command

MASK2FORMER = "mask2former/mask2former_swin-b-in22k-384x384-pre_8xb2-160k_ade20k-640x640.py"
MAE = "mae/mae-base_upernet_8xb2-amp-160k_ade20k-512x512.py"


def swin_config(configs: Path, shrink: int) -> str:
    tile, stride = (1366 // shrink, 2048 // shrink), (1141 // shrink, 1712 // shrink)
    return f"""_base_ = {str(configs / MASK2FORMER)!r}
model = dict(test_cfg=dict(mode='slide', crop_size={tile}, stride={stride}))
test_pipeline = [dict(type='LoadImageFromFile'), dict(type='PackSegInputs')]
"""


def beit_config(configs: Path, shrink: int) -> str:
    side, stride = 896 // shrink, 640 // shrink
    return f"""_base_ = {str(configs / MASK2FORMER)!r}
model = dict(
    backbone=dict(_delete_=True, type='BEiT', img_size={side}, out_indices=(3, 5, 7, 11),
                  norm_cfg=dict(type='LN', eps=1e-6)),
    neck=dict(type='Feature2Pyramid', embed_dim=768),
    decode_head=dict(in_channels=[768] * 4),
    test_cfg=dict(mode='slide', crop_size={side}, stride={stride}))
test_pipeline = [dict(type='LoadImageFromFile'), dict(type='Resize', scale=({side}, {4 * side}), keep_ratio=True)]
"""


def mae_config(configs: Path, shrink: int) -> str:
    """The backbone, the crop and the scales are edited; the sliding window and the padded size are left at 512."""
    side = 384 // shrink
    return f"""_base_ = {str(configs / MAE)!r}
model = dict(backbone=dict(img_size=({side}, {side})))
for loader in (_base_.train_dataloader, _base_.val_dataloader):
    for step in loader.dataset.pipeline:
        if 'scale' in step:
            step.scale = ({side}, {side})
        if 'crop_size' in step:
            step.crop_size = ({side}, {side})
"""


def draw(size: tuple[int, int], seed: int = 0) -> Image.Image:
    blobs = np.random.default_rng(seed).integers(0, 256, (12, 18, 3), np.uint8)
    return Image.fromarray(blobs).resize(size[::-1], Image.Resampling.BICUBIC)


def import_random(folder: Path, size: tuple[int, int]) -> None:
    """Write `model`, imported from a random checkpoint for `config.py`, and `photo.jpg`."""
    import torch

    import anysize
    from anysize.interop.mmseg.config import read_config
    from anysize.interop.mmseg.model import read_model_settings
    from anysize.interop.mmseg.names import to_mmseg_name
    from anysize.models.network import build_network

    torch.manual_seed(0)
    model = read_model_settings(read_config(folder / "config.py"))
    state = build_network(model, 3, 150).state_dict()
    torch.save({"state_dict": {to_mmseg_name(name, model, []): state[name] for name in state}}, folder / "random.pth")
    anysize.convert(folder / "config.py", folder / "random.pth", out=folder / "model")
    draw(size).save(folder / "photo.jpg")


def write_tiles(folder: Path, side: int) -> None:
    for seed, split in enumerate(("training", "training", "validation")):
        image = draw((side, side), seed)
        mask = Image.fromarray((np.asarray(image)[:, :, 0] > 127).astype(np.uint8)).convert("RGB")
        for picture, name in ((image, f"images/{split}/{seed}.tif"), (mask, f"annotations/{split}/{seed}.png")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            picture.save(folder / name)


def measure(title: str, *arguments: str | Path) -> None:
    measured = command(*arguments)
    print(f"{title}: {measured.seconds:.0f} s, peak {measured.peak_gb:.2f} GB", flush=True)


def run(name: str, folder: Path, shrink: int) -> None:
    model, data = folder / "model", folder / "data"
    if name == "mae":
        write_tiles(data, 384 // shrink)
        half = "fp16" if shutil.which("nvidia-smi") else "bf16"
        options = (
            "--steps",
            "1",
            "--no-pretrained",
            f"--set=train.precision={half}",
            f"--set=inference.precision={half}",
        )
        measure("mae, train and validate", "train", folder / "config.py", "--data", data, "--out", model, *options)
        measure("mae, evaluate with TTA", "evaluate", model, data, "--tta")
        return
    # A child starts with its parent's peak memory, so this process never loads a model.
    size = 3648 // shrink, 5472 // shrink
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(import_random, (folder, size))
    measure(f"{name}, predict {size[0]}x{size[1]}", "predict", model, folder / "photo.jpg", "--out", folder / "out")
    assert Image.open(folder / "out/photo.png").size == size[::-1]


def main() -> None:
    writers = {"swin": swin_config, "beit": beit_config, "mae": mae_config}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", type=Path)
    parser.add_argument("names", nargs="*", help="any of swin, beit and mae; by default all")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this, for a quick check")
    options = parser.parse_args()
    for name in options.names or writers:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "config.py").write_text(writers[name](options.configs.resolve(), options.shrink), "utf-8")
            run(name, Path(scratch), options.shrink)


if __name__ == "__main__":
    main()
