from anysize.models.backbones.weight_layouts import load_convnext as load_convnext  # MOVED
