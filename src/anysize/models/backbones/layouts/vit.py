from anysize.models.backbones.weight_layouts import load_vit as load_vit  # MOVED
