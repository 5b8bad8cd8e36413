"""On features, for images that have any number of the classes: the classifier and its scores."""
