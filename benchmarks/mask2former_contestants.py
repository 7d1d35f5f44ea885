"""One library doing one work of mask2former_speed.py, which starts this in that library's environment.

A prediction goes from a uint8 array to an array of labels. The time is the best of some runs after a first one.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

CLASSES = 150
MEAN, STD = np.array([0.485, 0.456, 0.406], "f4") * 255, np.array([0.229, 0.224, 0.225], "f4") * 255
Run = Callable[[np.ndarray], Any]


class Work(NamedTuple):
    size: tuple[int, int]
    runs: int
    """On a CPU."""
    tile: int | None = None
    stride: int | None = None


WORKS = {
    "tile": Work((512, 512), 3),
    "windows": Work((1024, 1536), 1, 512, 426),
    "whole": Work((1824, 2736), 1),
    "train": Work((512, 512), 2),
}


def draw(size: tuple[int, int]) -> np.ndarray:
    blobs = np.random.default_rng(0).integers(0, 256, (12, 18, 3), np.uint8)
    return np.array(Image.fromarray(blobs).resize(size[::-1], Image.Resampling.BICUBIC))


def normalised(image: np.ndarray, device: str) -> Any:
    import torch

    return torch.from_numpy((image - MEAN) / STD).permute(2, 0, 1)[None].contiguous().to(device)


def batch(image: np.ndarray, device: str) -> tuple[Any, Any]:
    """Two images, and labels with eight bands of one class each."""
    import torch

    labels = (torch.arange(len(image), device=device) * 8 // len(image))[:, None].expand(2, *image.shape[:2])
    return torch.cat([normalised(view, device) for view in (image, image[:, ::-1])]), labels.contiguous()


def autocast(device: str, precision: str) -> Any:
    import torch

    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(torch.device(device).type, dtype, enabled=precision in ("fp16", "bf16"))


def with_anysize(folder: Path, work: Work, training: bool, device: str, precision: str) -> Run:
    import torch

    import anysize
    from anysize.training.update import build_update

    model = anysize.load(folder / "anysize")
    if training:
        settings = model.plan.train.model_copy(update={"precision": precision, "lr": 1e-5})
        update = build_update(model.network, model.plan.model_copy(update={"train": settings}), torch.device(device))
        return lambda image: update([batch(image, device)], 1.0)
    keys: dict[str, Any] = {"inference.pad_multiple": 32}
    if work.tile:
        keys = {f"inference.{key}": value for key, value in {"whole": False, "blend": "uniform"}.items()}
    sizes = {"tile": work.tile, "stride": work.stride} if work.tile else {}
    return lambda image: model.predict(image, device=device, precision=precision, set=keys, **sizes).labels


def with_mmseg(folder: Path, work: Work, training: bool, device: str, precision: str) -> Run:
    import mmseg
    import torch
    from mmengine import Config
    from mmseg.apis import inference_model, init_model

    configs = Path(mmseg.__file__).parent / ".mim/configs/mask2former"
    config = Config.fromfile(configs / "mask2former_swin-t_8xb2-160k_ade20k-512x512.py")
    config.test_pipeline = [{"type": "LoadImageFromNDArray"}, {"type": "PackSegInputs"}]
    if work.tile:
        config.model.test_cfg = {"mode": "slide", "crop_size": (work.tile,) * 2, "stride": (work.stride,) * 2}
        config.model.data_preprocessor.test_cfg = None  # its sliding window crashes on a padded image
    model = init_model(config, device=device)
    missing, unknown = model.load_state_dict(torch.load(folder / "mmseg.pth"), strict=False)
    assert not unknown and all(name.endswith("relative_position_index") for name in missing), (missing, unknown)
    return lambda image: inference_model(model, image[:, :, ::-1].copy()).pred_sem_seg.data[0].cpu().numpy()


def with_transformers(folder: Path, work: Work, training: bool, device: str, precision: str) -> Run:
    import torch
    import torch.nn.functional as F
    import transformers

    model = transformers.Mask2FormerForUniversalSegmentation.from_pretrained(folder / "transformers").to(device)
    optimiser = torch.optim.AdamW(model.train(training).parameters(), 1e-5, fused=True)

    def step(image: np.ndarray) -> None:
        images, labels = batch(image, device)
        classes = [plane.unique() for plane in labels]
        masks = [(plane == present[:, None, None]).float() for plane, present in zip(labels, classes, strict=True)]
        with autocast(device, precision):
            loss = model(images, mask_labels=masks, class_labels=classes).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    def scores(pixels: Any) -> Any:
        """As published. The library's own post-processing detours through 384x384, which moves edges."""
        height, width = pixels.shape[2:]
        pixels = F.pad(pixels, (0, -width % 32, 0, -height % 32))
        with autocast(device, precision):
            output = model(pixels)
        masks = F.interpolate(output.masks_queries_logits.float(), pixels.shape[2:], mode="bilinear")[0].sigmoid_()
        shares = output.class_queries_logits[0].float().softmax(dim=1)[:, :-1]
        return torch.einsum("qk,qhw->khw", shares, masks)[:, :height, :width]

    @torch.no_grad()
    def predict(image: np.ndarray) -> np.ndarray:
        pixels, tile, stride = normalised(image, device), work.tile, work.stride
        if tile is None or stride is None:
            return scores(pixels).max(dim=0).indices.cpu().numpy()
        total = pixels.new_zeros(CLASSES, *image.shape[:2])
        tops, lefts = ([*range(0, side - tile, stride), max(side - tile, 0)] for side in image.shape[:2])
        for top in tops:
            for left in lefts:
                window = ..., slice(top, top + tile), slice(left, left + tile)
                total[window] += scores(pixels[window])
        return total.max(dim=0).indices.cpu().numpy()

    return step if training else predict


def main(library: str, place: str, name: str, device: str, precision: str, shrink: str) -> None:
    import torch

    folder, on_gpu, work, divisor = Path(place), device != "cpu", WORKS[name], int(shrink)
    if work.tile and work.stride:
        work = work._replace(tile=work.tile // divisor, stride=work.stride // divisor)
    start = {"anysize": with_anysize, "mmseg": with_mmseg, "transformers": with_transformers}[library]
    run = start(folder, work, name == "train", device, precision)
    image = draw((work.size[0] // divisor, work.size[1] // divisor))
    run(image if on_gpu else image[:512, :512])
    times = []
    for _ in range(10 if on_gpu else work.runs):
        started = time.perf_counter()
        labels = run(image)
        if on_gpu:
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated(device) if on_gpu else resident
    if name != "train":
        np.save(folder / "labels.npy", labels)
    figures = {"seconds": min(times), "peak_gb": peak / 1e9, "torch": torch.__version__.partition("+")[0]}
    (folder / "figures.json").write_text(json.dumps(figures), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
