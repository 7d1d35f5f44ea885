from anysize.metrics.base import unused_name as unused_name  # MOVED
