from anysize.ops.tuning import emulate_half_precision

quick_half = emulate_half_precision  # MOVED
