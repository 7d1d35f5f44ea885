from anysize.models.registry import BACKBONE_PRESETS, get_family, parse_model_name

BACKBONES = BACKBONE_PRESETS  # MOVED
family_of = get_family  # MOVED
named_model = parse_model_name  # MOVED
