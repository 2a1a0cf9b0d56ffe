"""DynaTune: which task of a model gets the next slice of tuning time."""
