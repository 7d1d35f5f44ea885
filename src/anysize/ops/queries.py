from anysize.ops.transformer import ADD_SCORES_KERNELS, BEST_SCORES_KERNELS
from anysize.ops.transformer import add_scores as add_scores  # MOVED

ADD_KERNELS = ADD_SCORES_KERNELS  # MOVED
BEST_KERNELS = BEST_SCORES_KERNELS  # MOVED
