from anysize.ops.memory import run_in_strips

in_strips = run_in_strips  # MOVED
