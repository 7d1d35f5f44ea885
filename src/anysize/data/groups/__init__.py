"""Finding the images that share a source, such as a video, a scene or a patient."""
