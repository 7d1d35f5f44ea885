"""Finding the images that share a source, such as a video, a scene or a patient, and keeping them in one split."""
