"""Work on embeddings: the few-label classifier, neighbours, accuracy estimates."""
