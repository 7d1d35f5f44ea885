"""One random Mask2Former Swin-T in the formats of transformers, anysize and mmsegmentation, for mask2former_speed.py.

python benchmarks/mask2former_weights.py FOLDER
"""

import sys
from pathlib import Path

import torch
import transformers

import anysize
from anysize.interop.mmseg.names import to_mmseg_name
from mask2former_contestants import CLASSES


def random_model() -> torch.nn.Module:
    """As initialised, all queries are alike and every pixel gets one class, which would make a comparison empty."""
    torch.manual_seed(0)
    backbone = transformers.SwinConfig(drop_path_rate=0.3, out_features=[f"stage{index}" for index in (1, 2, 3, 4)])
    config = transformers.Mask2FormerConfig(backbone_config=backbone, num_labels=CLASSES)
    model = transformers.Mask2FormerForUniversalSegmentation(config)
    for name, value in model.state_dict().items():
        if "queries_" in name:
            value.normal_(std=1)
        elif value.ndim > 1:
            gain = 4 if "class_predictor" in name else 2 if "mask_embedder" in name else 1
            # Weak layers in the decoder keep its queries apart.
            value.normal_(std=(0.3 if ".decoder.layers." in name else gain) * value[0].numel() ** -0.5)
    return model


def main(folder: Path) -> None:
    random_model().save_pretrained(folder / "transformers")
    transformers.Mask2FormerImageProcessor(do_resize=False).save_pretrained(folder / "transformers")
    model = anysize.convert(folder / "transformers", out=folder / "anysize")
    state = {to_mmseg_name(name, model.plan.model, []): value for name, value in model.network.state_dict().items()}
    torch.save(state, folder / "mmseg.pth")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
