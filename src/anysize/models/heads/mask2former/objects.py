from anysize.models.heads.mask2former.predictions import MIN_PROBABILITY

LEAST_PROBABILITY = MIN_PROBABILITY  # MOVED
