from anysize.models.backbones.simple import PlainEncoder as PlainEncoder  # MOVED
