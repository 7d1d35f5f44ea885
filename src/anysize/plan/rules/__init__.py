"""The planner's rules: every automatic choice, with its reason."""
