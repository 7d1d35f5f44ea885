from anysize.models import pretrained

loading = pretrained  # MOVED
