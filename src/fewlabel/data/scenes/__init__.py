"""Scenes and slides: images so large that they are cut into windows, which are read on demand."""
