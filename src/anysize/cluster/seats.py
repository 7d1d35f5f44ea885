from anysize.distributed.ranks import is_launched as is_launched  # MOVED
