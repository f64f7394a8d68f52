"""From users' files to batches of tensors."""
