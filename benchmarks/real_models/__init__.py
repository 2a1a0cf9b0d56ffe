"""Well-known models, as PyTorch exports them."""
