"""Reading the configs and checkpoints of mmsegmentation 0.x and 1.x, without importing it."""
