"""The tiny models that `mmseg_cases.py` makes. Sizes are odd wherever mmsegmentation accepts that."""

from typing import Any

Node = dict[str, Any]
NORM = {"type": "BN"}
DILATED = {"strides": (1, 2, 1, 1), "dilations": (1, 1, 2, 4), "contract_dilation": True}
WHOLE = {"mode": "whole"}


def resnet(kind: str, depth: int, **options: Any) -> Node:
    return {"type": kind, "depth": depth, "base_channels": 4, "stem_channels": 4, **options}


def vit(kind: str, size: tuple[int, int], **options: Any) -> Node:
    layers = {"num_layers": 4, "out_indices": (0, 1, 2, 3), "patch_size": 8, "mlp_ratio": 2}
    return {"type": kind, "img_size": size, "embed_dims": 16, "num_heads": 2, **layers, **options}


def swin(**options: Any) -> Node:
    return {"type": "SwinTransformer", "embed_dims": 8, "depths": (2, 1, 3, 2), "num_heads": (1, 2, 2, 4), **options}


def head(kind: str, inputs: Any, index: Any, **options: Any) -> Node:
    common = {"channels": 8, "num_classes": 3, "norm_cfg": NORM}
    return {"type": kind, "in_channels": inputs, "in_index": index, **common, **options}


def uper(inputs: list[int], **options: Any) -> Node:
    return head("UPerHead", inputs, [0, 1, 2, 3], **options)


def mask2former(inputs: list[int], **options: Any) -> Node:
    attention = {"embed_dims": 16, "num_heads": 2, "batch_first": True}
    deformable = {"embed_dims": 16, "num_heads": 4, "num_levels": 3, "num_points": 2, "batch_first": True}
    encoder = {"self_attn_cfg": deformable, "ffn_cfg": {"embed_dims": 16, "feedforward_channels": 24}}
    decoder = {"self_attn_cfg": attention, "cross_attn_cfg": attention}
    decoder["ffn_cfg"] = {"embed_dims": 16, "feedforward_channels": 20}
    return {
        **{"type": "Mask2FormerHead", "in_channels": inputs, "feat_channels": 16, "out_channels": 16},
        **{"num_classes": 3, "num_queries": 7, "positional_encoding": {"num_feats": 8, "normalize": True}},
        "pixel_decoder": {
            "type": "mmdet.MSDeformAttnPixelDecoder",
            "norm_cfg": {"type": "GN", "num_groups": 4},
            "encoder": {"num_layers": 1, "layer_cfg": encoder},
            "positional_encoding": {"num_feats": 8, "normalize": True},
        },
        "transformer_decoder": {"num_layers": 3, "layer_cfg": decoder},
        "loss_cls": {"type": "mmdet.CrossEntropyLoss", "class_weight": [1.0, 1.0, 1.0, 0.1]},
        "loss_mask": {"type": "mmdet.CrossEntropyLoss", "use_sigmoid": True},
        "loss_dice": {"type": "mmdet.DiceLoss"},
        **options,
    }


def slide(crop: tuple[int, int], stride: tuple[int, int]) -> Node:
    return {"mode": "slide", "crop_size": crop, "stride": stride}


def case(backbone: Node, decode_head: Node, test_cfg: Node = WHOLE, **rest: Any) -> Node:
    """`rest`: other keys of the model, and `size`, `resize`, `preprocessor` and `tta` to change the defaults."""
    outside = {"size": (83, 121), "resize": [{"scale": (400, 100)}], "preprocessor": {}, "tta": True}
    outside = {key: rest.pop(key, default) for key, default in outside.items()}
    model = {"type": "EncoderDecoder", "backbone": backbone, "decode_head": decode_head, "test_cfg": test_cfg, **rest}
    return {"model": model, **outside}


PYRAMID = {"type": "Feature2Pyramid", "embed_dim": 16, "norm_cfg": NORM}
AUXILIARY = head("FCNHead", 16, 2, num_convs=1, concat_input=False)
UNET = {"type": "UNet", "base_channels": 2, "num_stages": 3, "strides": (1, 2, 1), "downsamples": (True, True)}
UNET |= {"enc_num_convs": (1, 2, 3), "dec_num_convs": (2, 1), "enc_dilations": (1, 1, 2), "dec_dilations": (2, 1)}
CONVNEXT = {"type": "mmpretrain.ConvNeXt", "arch": {"depths": [1, 1, 2, 1], "channels": [6, 8, 12, 20]}}
CONVNEXT |= {"out_indices": [0, 1, 2, 3], "gap_before_final_norm": False}
PLUS = head("DepthwiseSeparableASPPHead", 32, 3, c1_in_channels=4, c1_channels=3, dilations=(1, 2, 3))

NEW = {
    "psp_aligned": case(
        resnet("ResNetV1c", 50, **DILATED), head("PSPHead", 128, 3, align_corners=True), slide((65, 65), (43, 43))
    ),
    "deeplabv3_multigrid": case(
        resnet("ResNetV1c", 50, strides=(1, 2, 2, 1), dilations=(1, 1, 1, 2), multi_grid=(1, 2, 4)),
        head("ASPPHead", 128, 3, dilations=(1, 2, 4)),
    ),
    "deeplabv3plus_padded": case(
        resnet("ResNet", 18, **DILATED),
        PLUS | {"align_corners": True},
        preprocessor={"test_cfg": {"size_divisor": 32}},
        auxiliary_head=[AUXILIARY, AUXILIARY],
    ),
    "fcn_bgr_stretched": case(
        resnet("ResNetV1d", 34),
        head("FCNHead", [8, 16], [1, 2], input_transform="resize_concat", dilation=2),
        resize=[{"scale": (96, 140), "keep_ratio": False}],
        preprocessor={"bgr_to_rgb": False},
    ),
    "fcn_sigmoid": case(
        resnet("ResNet", 50, style="caffe"),
        head("FCNHead", 32, 1, num_classes=2, out_channels=1, threshold=0.45),
        resize=[{"scale_factor": 1.3}],
        tta=False,
    ),
    "unet_psp_padded": case(
        UNET, head("PSPHead", 2, 2), slide((32, 48), (20, 31)), preprocessor={"test_cfg": {"size": (128, 128)}}
    ),
    "upernet_swin_window4": case(
        swin(window_size=4, qkv_bias=False, patch_norm=False),
        uper([8, 16, 32, 64], align_corners=True, pool_scales=(1, 3)),
        resize=[{"scale": (300, 70)}, {"type": "ResizeToMultiple", "size_divisor": 32}],
    ),
    "upernet_swin_window12": case(swin(window_size=12), uper([8, 16, 32, 64]), slide((256, 96), (171, 50))),
    "upernet_mae_oblong": case(
        vit("MAE", (32, 48), final_norm=True), uper([16] * 4), slide((32, 48), (21, 33)), neck=PYRAMID
    ),
    "upernet_beit_multilevel": case(
        vit("BEiT", (48, 48), num_layers=5, qv_bias=False),
        uper([12] * 4),
        slide((48, 48), (40, 40)),
        neck={"type": "MultiLevelNeck", "in_channels": [16] * 4, "out_channels": 12, "scales": [4, 2, 1, 0.5]},
    ),
    "upernet_convnext_whole": case(CONVNEXT, uper([6, 8, 12, 20]), resize=[]),
    "mask2former_resnet": case(
        resnet("ResNet", 50),
        mask2former([16, 32, 64, 128], enforce_decoder_input_project=True, align_corners=True),
        preprocessor={"test_cfg": {"size_divisor": 32}},
    ),
    "mask2former_beit": case(
        vit("BEiT", (32, 32)),
        mask2former([16] * 4),
        slide((32, 32), (23, 23)),
        neck=PYRAMID,
        size=(45, 61),
        resize=[{"scale": (56, 224)}],
    ),
}
OLD = {
    "old_deeplabv3plus": case(resnet("ResNetV1c", 18, **DILATED), PLUS, auxiliary_head=AUXILIARY),
    "old_swin_bgr": case(swin(), uper([8, 16, 32, 64], align_corners=True), preprocessor={"bgr_to_rgb": False}),
    "old_mae": case(
        vit("MAE", (32, 32)),
        uper([16] * 4),
        slide((32, 32), (21, 21)),
        neck=PYRAMID,
        auxiliary_head=AUXILIARY,
        size=(45, 61),
        resize=[{"scale": (160, 40), "min_size": 32}],
    ),
}


def hrnet(widths: tuple[int, ...]) -> Node:
    extra = {"stage1": {"num_modules": 1, "num_branches": 1, "block": "BOTTLENECK", "num_blocks": (2,)}}
    extra["stage1"]["num_channels"] = (3,)
    for count, units, blocks in ((2, 1, 2), (3, 2, 1), (4, 1, 1)):
        stage = {"num_modules": units, "num_branches": count, "block": "BASIC", "num_blocks": (blocks,) * count}
        extra[f"stage{count}"] = stage | {"num_channels": widths[:count]}
    return {"type": "HRNet", "extra": extra}


def knet(base: Node) -> Node:
    update = {"type": "KernelUpdator", "in_channels": 8, "feat_channels": 8, "out_channels": 8}
    stage = {"type": "KernelUpdateHead", "in_channels": 16, "out_channels": 16, "num_heads": 2, "num_mask_fcs": 2}
    stage |= {"feedforward_channels": 12, "feat_transform_cfg": {"act_cfg": None}, "kernel_updator_cfg": update}
    heads = {"kernel_generate_head": base | {"channels": 16}, "kernel_update_head": [stage, stage]}
    return {"type": "IterativeDecodeHead", "num_stages": 2, **heads}


def compact(backbone: Node, decode_head: Any, test_cfg: Node = WHOLE, **rest: Any) -> Node:
    return case(backbone, decode_head, test_cfg, **{"resize": [], "tta": False} | rest)


BGR = {"bgr_to_rgb": False}
EIGHTHS = (136, 200)
"""mmsegmentation runs PIDNet and DDRNet only on multiples of 8. These sides are no multiples of 16."""
MIT = {"type": "MixVisionTransformer", "embed_dims": 4, "num_layers": [2, 1, 2, 1], "num_heads": [1, 2, 3, 4]}
PCPVT = {"type": "PCPVT", "embed_dims": [4, 8, 12, 16], "depths": [2, 1, 2, 1], "num_heads": [1, 2, 3, 4]}
PCPVT |= {"qkv_bias": True, "mlp_ratios": [4, 3, 2, 1]}
FPN = {"type": "FPN", "in_channels": [4, 8, 12, 16], "out_channels": 6, "num_outs": 4}
STDC = {"type": "STDCNet", "stdc_type": "STDCNet1", "in_channels": 3, "channels": (4, 8, 16, 32, 48)}
STDC |= {"bottleneck_type": "cat", "norm_cfg": NORM, "act_cfg": {"type": "ReLU"}}
STDC = {"type": "STDCContextPathNet", "backbone_cfg": STDC, "last_in_channels": (48, 32), "out_channels": 8}
STDC["ffm_cfg"] = {"in_channels": 24, "out_channels": 12}
ALL = {"input_transform": "resize_concat", "index": (0, 1, 2, 3), "inputs": [4, 6, 8, 10]}
SEGMENTER = head("SegmenterMaskTransformerHead", 16, -1, num_layers=2, num_heads=3, embed_dims=12)
SEGMENTER["norm_cfg"] = {"type": "LN"}
HAMBURGER = head("LightHamHead", [6, 8, 10], [1, 2, 3], ham_channels=12, ham_kwargs={"MD_R": 4, "rand_init": False})
HAMBURGER["norm_cfg"] = {"type": "GN", "num_groups": 2}
SMALL_DILATED = resnet("ResNetV1c", 18, **DILATED)

COMPACT = {
    "segformer_mit": compact(MIT, head("SegformerHead", [4, 8, 12, 16], [0, 1, 2, 3]), preprocessor=BGR),
    "semanticfpn_pcpvt": compact(
        PCPVT, head("FPNHead", [6] * 4, [0, 1, 2, 3], feature_strides=[4, 8, 16, 32]), neck=FPN
    ),
    "upernet_pcpvt_norms": compact(
        PCPVT | {"norm_after_stage": True},
        head("UPerHead", [6] * 3, [0, 1, 2]),
        neck=FPN | {"start_level": 1, "num_outs": 3, "norm_cfg": NORM, "upsample_cfg": {"mode": "bilinear"}},
    ),
    "ocr_hrnet": compact(
        hrnet((4, 6, 8, 10)),
        [
            head("FCNHead", **ALL, kernel_size=1, num_convs=1, concat_input=False),
            head("OCRHead", **ALL, ocr_channels=5),
        ],
        type="CascadeEncoderDecoder",
        num_stages=2,
    ),
    "segmenter_vit": compact(vit("VisionTransformer", (32, 48), out_indices=-1, final_norm=True), SEGMENTER),
    "upernet_vit_no_class_token": compact(
        vit("VisionTransformer", (32, 32), with_cls_token=False, interpolate_mode="bilinear", patch_bias=True),
        uper([16] * 4),
        slide((50, 50), (41, 41)),
    ),
    "pidnet_light": compact(
        {"type": "PIDNet", "channels": 4, "ppm_channels": 6}, head("PIDHead", 16, -1, align_corners=True), size=EIGHTHS
    ),
    "pidnet_large": compact(
        {"type": "PIDNet", "channels": 4, "ppm_channels": 6, "num_stem_blocks": 3, "align_corners": True},
        head("PIDHead", 16, -1, num_classes=2, out_channels=1, threshold=0.5),
        size=EIGHTHS,
    ),
    "ddrnet": compact({"type": "DDRNet", "channels": 4, "ppm_channels": 6}, head("DDRHead", 16, -1), size=EIGHTHS),
    "fcn_stdc": compact(
        STDC,
        head("FCNHead", [12, 8], [3, 1], input_transform="resize_concat"),
        auxiliary_head=[head("FCNHead", 8, 2), head("STDCHead", 16, 0, num_classes=2)],
        preprocessor=BGR,
    ),
    "segnext_mscan": compact(
        {"type": "MSCAN", "embed_dims": [4, 6, 8, 10], "depths": [1, 2, 1, 1], "mlp_ratios": [4, 3, 2, 1]}, HAMBURGER
    ),
    "knet_upernet": compact(swin(), knet(uper([8, 16, 32, 64]))),
    "nonlocal": compact(SMALL_DILATED, head("NLHead", 32, 3, align_corners=True)),
    "nonlocal_disentangled": compact(SMALL_DILATED, head("DNLHead", 32, 3, concat_input=False)),
    "gcnet": compact(SMALL_DILATED, head("GCHead", 32, 3, ratio=0.5)),
    "danet": compact(SMALL_DILATED, head("DAHead", 32, 3, pam_channels=3)),
    "fcn_resnext": compact(
        resnet("ResNeXt", 50, groups=2, base_width=3, **DILATED),
        head("FCNHead", 128, 3, channels=128, num_convs=0, concat_input=False, norm_cfg=None),
    ),
    "psp_timm_dilated": compact(
        {"type": "TIMMBackbone", "model_name": "test_resnet", "pretrained": False, "output_stride": 8},
        head("PSPHead", 96, 4),
        preprocessor=BGR,
    ),
    "upernet_timm_convnext": compact(
        {
            "type": "mmpretrain.TIMMBackbone",
            "model_name": "test_convnext",
            "features_only": True,
            "out_indices": (1, 2, 3),
        },
        head("UPerHead", [32, 48, 64], [0, 1, 2]),
    ),
}
"""The cases that the tests use. Each is also written as one small file, without its weights."""
