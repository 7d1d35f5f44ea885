from anysize.plan.rules.instance import choose_duplicate_cover

choose_settings = choose_duplicate_cover  # MOVED
