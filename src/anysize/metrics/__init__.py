"""The metrics of each task, and the scorers that accumulate them image by image."""
