from anysize.ops.fields import best_class as best_class  # MOVED
from anysize.ops.fields import require_finite as require_finite  # MOVED
