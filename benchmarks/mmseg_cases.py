"""Make random models in mmsegmentation, and record what it predicts with them.

Run it in an environment that has mmsegmentation, then compare with `mmseg_compare.py FOLDER`:

    python benchmarks/mmseg_cases.py FOLDER [CASE | CONFIG.py]...

Release 1.2.2 (with mmdet and mmpretrain) makes the cases of NEW; release 0.30 (with mmcv 1.7) makes those of OLD.
`mmseg_families.py` has them. 1.2.2 also makes those of COMPACT, whose `.npz` files go to `tests/interop/mmseg_cases`,
and a full-size case of any config that is named.
"""

import copy
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import mmseg
import numpy as np
import torch

from mmseg_families import COMPACT, NEW, OLD, Node

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from mmseg_random import SCORE_STEP, draw_image, draw_weight

STATISTICS = {"mean": [120.0, 110.0, 90.0], "std": [60.0, 50.0, 70.0]}
RATIOS = [0.75, 1.0, 1.5]
PUBLISHED_SIZE, PUBLISHED_EIGHTHS = (301, 427), (296, 424)


def randomise(model: torch.nn.Module) -> None:
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not name.endswith("_kernel"):
            tensor.copy_(torch.from_numpy(draw_weight(name, tensor.shape)))


def balance(model: Any, predict: Callable[[], np.ndarray]) -> None:
    """Even out the classes' mean scores, so that the mask holds several classes."""
    head = model.decode_head[-1] if isinstance(model.decode_head, torch.nn.ModuleList) else model.decode_head
    if hasattr(head, "kernel_update_head"):  # K-Net has no bias, so the features of its last stage are centred.
        conv, outputs = head.kernel_update_head[-1].feat_transform.conv, []
        with conv.register_forward_hook(lambda _, __, output: outputs.append(output.mean((0, 2, 3)))):
            predict()
        conv.bias.data -= outputs[0]
        return
    means = torch.from_numpy(predict().mean(axis=(1, 2)))
    if hasattr(head, "cls_embed"):
        head.cls_embed.bias.data[:-1] -= (means / means.mean()).log()
    else:
        (head.mask_norm if hasattr(head, "mask_norm") else head.conv_seg).bias.data -= means


def names_of(model: Any) -> tuple[list[str], list[list[int]]]:
    count = model.num_classes
    return ["soil", "crop", "weed"][:count], [[90, 60, 30], [0, 200, 0], [200, 0, 200]][:count]


def predict_image(model: Any, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the logits and the mask of the folder's image."""
    from mmseg.apis import inference_model

    result = inference_model(model, str(folder / "input.png"))
    scores = result.seg_logits.data
    return (scores.logit() if len(scores) == 1 else scores).numpy(), result.pred_sem_seg.data[0].byte().numpy()


def write_compact(folder: Path) -> None:
    """Write a case as one file, which has only those weights that `draw_weight` does not give."""
    checkpoint, expected = torch.load(folder / "checkpoint.pth"), np.load(folder / "expected.npz")
    state = {name: tensor.numpy() for name, tensor in checkpoint["state_dict"].items() if tensor.is_floating_point()}
    changed = {name: array for name, array in state.items() if (array != draw_weight(name, array.shape)).any()}
    text = json.dumps({"config": checkpoint["meta"]["cfg"], "shapes": {name: state[name].shape for name in state}})
    scores = expected["seg_logits"][:, ::SCORE_STEP, ::SCORE_STEP]
    np.savez_compressed(f"{folder}.npz", text=text.encode(), mask=expected["mask"], scores=scores, **changed)


def make_published(path: Path, folder: Path, size: tuple[int, int]) -> None:
    """Make a case of a config as it is, with BatchNorm statistics measured on the image, and no resizing."""
    from mmengine import Config
    from mmseg.apis import init_model

    config = Config.fromfile(path)
    for step in config.test_pipeline:
        if step["type"] == "Resize":
            step["scale"] = size[::-1]
    if "ham_kwargs" in config.model.decode_head:
        config.model.decode_head.ham_kwargs.rand_init = False  # Otherwise no two runs of mmsegmentation agree.
    text, model = config.pretty_text, init_model(config, device="cpu")
    randomise(model)
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)]

    def measure(norm: Any, inputs: tuple[torch.Tensor]) -> None:
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)) * 0.9)
        norm.running_var.copy_(inputs[0].square().mean((0, 2, 3)) + 0.01)

    hooks = [norm.register_forward_pre_hook(measure) for norm in norms]
    predict_image(model, folder)
    for hook in hooks:
        hook.remove()
    balance(model, lambda: predict_image(model, folder)[0])
    scores, mask = predict_image(model, folder)
    torch.save({"meta": {"cfg": text}, "state_dict": model.state_dict()}, folder / "checkpoint.pth")
    np.savez(folder / "expected.npz", seg_logits=scores, mask=mask)


def make_new(spec: Node, folder: Path) -> None:
    from mmengine import Config
    from mmseg.apis import init_model

    def pipeline(*steps: Node) -> list[Node]:
        return [{"type": "LoadImageFromFile"}, *steps, {"type": "PackSegInputs"}]

    def predict(steps: list[Node]) -> tuple[np.ndarray, np.ndarray]:
        model.cfg.test_pipeline = steps
        return predict_image(model, folder)

    resizes = [step if "type" in step else {"type": "Resize", "keep_ratio": True, **step} for step in spec["resize"]]
    scales = [{"type": "Resize", "scale_factor": ratio, "keep_ratio": True} for ratio in RATIOS]
    flips = [{"type": "RandomFlip", "prob": chance, "direction": "horizontal"} for chance in (0.0, 1.0)]
    preprocessor = {"type": "SegDataPreProcessor", **STATISTICS, "bgr_to_rgb": True, **spec["preprocessor"]}
    values = {"model": spec["model"] | {"data_preprocessor": preprocessor}, "test_pipeline": pipeline(*resizes)}
    values["tta_pipeline"] = [{"type": "LoadImageFromFile"}, {"type": "TestTimeAug", "transforms": [scales, flips]}]
    text = Config(values).pretty_text
    model = init_model(Config(copy.deepcopy(values)), device="cpu")
    randomise(model)
    for _ in range(4):
        balance(model, lambda: predict(pipeline(*resizes))[0])
    meta = {"cfg": text, "dataset_meta": dict(zip(("classes", "palette"), names_of(model), strict=True))}
    torch.save({"meta": meta, "state_dict": model.state_dict()}, folder / "checkpoint.pth")
    scores, mask = predict(pipeline(*resizes))
    np.savez_compressed(folder / "expected.npz", seg_logits=scores, mask=mask)
    if spec["tta"]:
        views = [torch.from_numpy(predict(pipeline(scale, flip))[0]).softmax(0) for scale in scales for flip in flips]
        mean = torch.stack(views).mean(0).numpy()
        np.savez_compressed(folder / "expected_tta.npz", probs=mean, mask=mean.argmax(0).astype(np.uint8))


def make_old(spec: Node, folder: Path) -> None:
    """0.x gives only probabilities, and here always with the ratios and flips of its test pipeline."""
    sys.modules["mmcv.ops"] = mock.Mock()  # Compiled, and used by none of these models.
    import mmcv
    from mmcv.runner import save_checkpoint
    from mmseg.apis import inference_segmentor, init_segmentor

    resize = dict(spec["resize"][0])
    scale, to_rgb = resize.pop("scale"), spec["preprocessor"].get("bgr_to_rgb", True)
    steps = [
        {"type": "Resize", **resize},
        {"type": "RandomFlip"},
        {"type": "Normalize", **STATISTICS, "to_rgb": to_rgb},
    ]
    steps += [{"type": kind, "keys": ["img"]} for kind in ("ImageToTensor", "Collect")]
    views = {"type": "MultiScaleFlipAug", "img_scale": scale, "img_ratios": RATIOS, "flip": True, "transforms": steps}
    values = {"model": spec["model"], "data": {"test": {"pipeline": [{"type": "LoadImageFromFile"}, views]}}}
    model = init_segmentor(mmcv.Config(copy.deepcopy(values)), device="cpu")
    randomise(model)
    seen, infer = [], model.inference
    model.inference = lambda *given: seen.append((result := infer(*given))[0].numpy().copy()) or result
    inference_segmentor(model, str(folder / "input.png"))
    balance(model, lambda: np.log(np.mean(seen, axis=0)))
    seen.clear()
    [mask] = inference_segmentor(model, str(folder / "input.png"))
    np.savez_compressed(folder / "expected_tta.npz", probs=np.mean(seen, axis=0), mask=mask.astype(np.uint8))
    names, palette = names_of(model)
    meta = {"config": mmcv.Config(values).pretty_text, "CLASSES": names, "PALETTE": np.array(palette)}
    save_checkpoint(model, str(folder / "checkpoint.pth"), meta=meta)


def main(out: str, *names: str) -> None:
    cases, make = (OLD, make_old) if mmseg.__version__.startswith("0.") else (NEW | COMPACT, make_new)
    torch.set_grad_enabled(False)
    for name in names or cases:
        folder = Path(out, Path(name).stem)
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        if name in cases:
            cv2.imwrite(str(folder / "input.png"), draw_image(cases[name]["size"])[:, :, ::-1])
            make(cases[name], folder)
        else:
            size = PUBLISHED_EIGHTHS if folder.name.startswith(("pidnet", "ddrnet")) else PUBLISHED_SIZE
            cv2.imwrite(str(folder / "input.png"), draw_image(size)[:, :, ::-1])
            make_published(Path(name), folder, size)
        if name in COMPACT:
            write_compact(folder)
        print(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
