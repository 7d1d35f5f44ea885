from anysize.models.backbones.weight_layouts import load_resnet as load_resnet  # MOVED
