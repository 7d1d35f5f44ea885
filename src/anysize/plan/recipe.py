from anysize.plan.request import Recipe as Recipe  # MOVED
