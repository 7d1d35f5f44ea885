from anysize.plan.plan import list_main_settings

main_settings = list_main_settings  # MOVED
