"""Using a finished model: embeddings and predictions."""
