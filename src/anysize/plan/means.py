from anysize.plan.rules.base import measure_budget

measure_means = measure_budget  # MOVED
