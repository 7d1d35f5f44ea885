import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from itertools import cycle

import pytest
import timm
import torch

import anysize
from anysize.errors import InputError
from anysize.models import pretrained
from anysize.models.network import build_network, fill_defaults, resolve_part
from anysize.models.presets import BACKBONE_PRESETS
from anysize.models.registry import HEADS, get_family, parse_model_name
from backbone_kit import noise

HRNET_CLASSIFIER = ("incre_modules", "downsamp_modules", "final_layer")
NARROW = {
    "plain": {},
    "resnet18": {"width": 4, "stem_width": 4},
    "swin-t": {"width": 6, "depths": (1, 1, 1, 1), "heads": (1, 1, 1, 1)},
    "convnext-t": {"widths": (4, 4, 4, 4), "depths": (1, 1, 1, 1)},
    "beit-b": {"width": 12, "depth": 4, "out_indices": (0, 1, 2, 3)},
}
SMALL_DECODER = {
    "width": 32,
    "queries": 4,
    "encoder_layers": 1,
    "decoder_layers": 3,
    "decoder_ffn": 8,
    "loss_points": 16,
}
NARROW_DEFAULTS = {
    "mit-b0": {"widths": (4, 4, 4, 4), "depths": (1, 1, 1, 1), "heads": (1, 1, 1, 1)},
    "mscan-t": {"widths": (4, 4, 4, 4), "depths": (1, 1, 1, 1)},
    "hrnet-w18": {"widths": (4, 4, 4, 4), "blocks": (1, 1, 1, 1), "units": (1, 1, 1), "width": 2, "stem_width": 4},
    "pidnet-s": {"width": 2, "pool_width": 2},
    "ddrnet-23s": {"width": 2, "pool_width": 2},
}


def list_pairs():
    """Heads with the same traits are fitted to a backbone alike, so they share the backbones out between them."""
    groups = defaultdict(list)
    for name, head in HEADS.items():
        if name not in ("maskrcnn", "linear", "own"):
            groups[repr(replace(head, class_path="", description="", default_backbone="", is_local=False))].append(name)
    pairs = [pair for heads in groups.values() for pair in zip(cycle(heads), NARROW)]
    return pairs + [
        (name, head.default_backbone) for name, head in HEADS.items() if head.default_backbone in NARROW_DEFAULTS
    ]


def narrow_head(head):
    small = SMALL_DECODER if head["kind"] == "mask2former" else {"width": 8, "groups": 2, "stages": 1}
    known = resolve_part(head, "head")[1]
    head = head | {name: value for name, value in small.items() if name in known}
    return head | {"base": narrow_head(head["base"])} if "base" in head else head


@pytest.mark.parametrize(("head", "backbone"), list_pairs())
def test_any_semantic_head_trains_all_of_any_backbone(head, backbone):
    model = parse_model_name(f"{head}-{backbone}")
    parts = {"backbone": model.backbone | (NARROW | NARROW_DEFAULTS)[backbone], "head": narrow_head(model.head)}
    network = build_network(fill_defaults(model.model_copy(update=parts)), 5, 3)
    images = noise(1, 5, 45, 70)
    sum(network.losses(images, (images[:, 0] > 0).long()).values()).backward()
    assert [
        name for name, parameter in network.named_parameters() if parameter.requires_grad and parameter.grad is None
    ] == []
    assert network.eval()(images).shape == (1, 3, 45, 70)


# The wider HRNets differ from W18 only in a number, and are slow to build. timm has no MiT.
IN_TIMM = [name for name, entry in BACKBONE_PRESETS.items() if (entry.pretrained or "").startswith(("timm", "face"))]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in IN_TIMM if name not in ("hrnet-w32", "hrnet-w48")])
def test_each_backbone_takes_the_tensors_of_the_weights_that_it_names(name, monkeypatch):
    """On the meta device, so at full size. DINOv2's weights are checked in timm's layout."""
    source = BACKBONE_PRESETS[name].pretrained
    timm_name = source.removeprefix("timm/") if source.startswith("timm/") else f"vit_{source[16:]}_patch14_dinov2"
    assert not source.startswith("timm/") or timm.models.get_pretrained_cfg(timm_name).hf_hub_id == source
    with torch.device("meta"):
        weights = timm.create_model(timm_name, num_classes=0).state_dict()
        backbone = build_network(parse_model_name(f"fpn-{name}"), 3, 2).backbone
        monkeypatch.setattr(pretrained, "fetch_weights", lambda _: weights)
        monkeypatch.setattr(torch.Tensor, "isfinite", lambda _: torch.tensor(True, device="cpu"))
        backbone.load_pretrained(source)  # It raises if a tensor is missing, left over or of another shape.
    weights = {name: tensor for name, tensor in weights.items() if not name.startswith(HRNET_CLASSIFIER)}
    ours, theirs = (sum(map(torch.numel, tensors.values())) for tensors in (backbone.state_dict(), weights))
    assert ours == pytest.approx(theirs, rel=0.005)


def test_names_are_resolved():
    model = parse_model_name(" Mask2Former ")
    assert (model.name, model.backbone["kind"], model.auxiliary) == ("mask2former-swin-t", "swin", ())
    assert parse_model_name("upernet-mae-b").neck == {"kind": "pyramid"}
    assert parse_model_name("psp-resnetv1c-50").backbone["dilations"] == (1, 1, 2, 4)
    assert parse_model_name("upernet-swin-s").auxiliary[0]["loss_weight"] == 0.4
    assert parse_model_name("unet-timm/convnext_femto").pretrained == "timm/convnext_femto"
    assert build_network(parse_model_name("unet-resnet18"), 3, 2).spec.strides == (2, 4, 8, 16, 32)
    assert [parse_model_name(name).name for name in ("segformer-B2", "ocr-w48")] == [
        "segformer-mit-b2",
        "ocr-hrnet-w48",
    ]
    assert (
        parse_model_name("ocr").head["base"]["level"] == parse_model_name("fcn-hrnet-w18").head["level"] == (0, 1, 2, 3)
    )
    assert anysize.models()["heads"].keys() == HEADS.keys() - {"own"}


@pytest.mark.parametrize(("name", "nearest"), [("upernett", "upernet"), ("fpn-swin-tiny", "swin-t")])
def test_unknown_names_get_the_nearest(name, nearest):
    with pytest.raises(InputError, match=f"Did you mean '{nearest}'"):
        parse_model_name(name)


def test_families():
    names = [
        "plain",
        "resnet50",
        "swin-b",
        "convnext-l",
        "dinov2-s",
        "timm/convnextv2_atto",
        "timm/vit_tiny_patch16_224",
    ]
    families = [get_family(parse_model_name(f"fpn-{name}").backbone) for name in names]
    assert families == ["conv", "conv", "swin", "convnext", "vit", "convnext", "vit"]
    assert get_family(BACKBONE_PRESETS["mae-b"].part) == "vit"


def test_listing_models_needs_no_torch():
    script = "import sys, anysize; anysize.models(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
