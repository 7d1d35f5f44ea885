"""Running a network over an image tile by tile, and joining the results in bounded memory."""
