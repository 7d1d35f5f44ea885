from anysize.models.backbones.weight_layouts import load_swin as load_swin  # MOVED
