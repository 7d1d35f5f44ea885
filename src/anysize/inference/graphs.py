from anysize.inference.tuned import GraphReplay

Replayed = GraphReplay  # MOVED
