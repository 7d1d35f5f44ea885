"""Plans: their sections, the planner that makes them from a dataset and a request, and model folders."""
