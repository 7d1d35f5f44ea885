from anysize.ops.transformer import fused_mlp

fused_perceptron = fused_mlp  # MOVED
