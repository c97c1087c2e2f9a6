"""Pure image operations on batches of tensors, on whichever device holds them."""
