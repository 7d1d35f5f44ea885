from anysize.plan.settings import format_bytes

amount = format_bytes  # MOVED
