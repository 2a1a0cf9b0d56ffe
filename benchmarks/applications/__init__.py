"""Real programs, with `InferenceSession` or `torch.compile` as their one changed line."""
