"""Converting the configs and checkpoints of other projects into plans and weights."""
