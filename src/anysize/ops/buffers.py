from anysize.ops.memory import run_in_chunks

in_chunks = run_in_chunks  # MOVED
