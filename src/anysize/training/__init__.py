"""The training loop, its optimiser and batches, and the run folder that it writes."""
