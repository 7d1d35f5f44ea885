from anysize.models.backbones.weight_layouts import load_unet as load_unet  # MOVED
