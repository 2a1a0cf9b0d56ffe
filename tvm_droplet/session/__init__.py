"""`InferenceSession`: run a model in parts, from the cache. Nothing here imports TVM."""
