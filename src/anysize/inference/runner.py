from anysize.inference.predictor import TileRunner

Runner = TileRunner  # MOVED
