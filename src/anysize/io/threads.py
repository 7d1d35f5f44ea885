from anysize.io.scan_cache import scan_in_threads

visit = scan_in_threads  # MOVED
