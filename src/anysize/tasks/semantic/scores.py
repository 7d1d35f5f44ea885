from anysize.metrics.base import mean_score as mean_score  # MOVED
from anysize.metrics.semantic import class_scores as class_scores  # MOVED
