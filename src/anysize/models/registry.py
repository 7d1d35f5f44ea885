"""The kinds of part that a plan can name. Each is imported when it is first used."""

BACKBONES = {
    "convnext": "anysize.models.backbones.convnext:ConvNeXt",
    "dilated": "anysize.models.backbones.dilated:DilatedNetwork",
    "own": "anysize.models.custom:CustomBackbone",
    "plain": "anysize.models.backbones.plain:PlainEncoder",
    "resnet": "anysize.models.backbones.resnet:ResNet",
    "swin": "anysize.models.backbones.swin:Swin",
    "timm": "anysize.models.backbones.timm_features:TimmBackbone",
    "unet": "anysize.models.backbones.unet:UNet",
    "vit": "anysize.models.backbones.vit:ViT",
}

NECKS = {
    "detail": "anysize.models.detail:DetailNeck",
    "multilevel": "anysize.models.necks:MultiLevelNeck",
    "pyramid": "anysize.models.necks:PyramidNeck",
}

HEADS = {
    "deeplabv3": "anysize.models.heads.deeplab:DeepLabV3Head",
    "deeplabv3plus": "anysize.models.heads.deeplab:DeepLabV3PlusHead",
    "fcn": "anysize.models.heads.fcn:FCNHead",
    "fpn": "anysize.models.heads.fpn:FPNHead",
    "linear": "anysize.models.heads.linear:LinearHead",
    "mask2former": "anysize.models.heads.mask2former.head:Mask2FormerHead",
    "maskrcnn": "anysize.models.heads.maskrcnn.head:MaskRCNNHead",
    "own": "anysize.models.custom:CustomHead",
    "psp": "anysize.models.heads.psp:PSPHead",
    "unet": "anysize.models.heads.unet:UNetHead",
    "upernet": "anysize.models.heads.upernet:UPerNetHead",
}
