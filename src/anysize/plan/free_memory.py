from anysize.plan.hardware import free_bytes as free_bytes  # MOVED
from anysize.plan.hardware import resident_bytes as resident_bytes  # MOVED
