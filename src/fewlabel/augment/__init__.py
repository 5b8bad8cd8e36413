"""Random views and masks, made for whole batches on the training device."""
