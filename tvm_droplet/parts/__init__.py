"""Cut a model into the parts that we compile and the rest. A session has this done for it."""
