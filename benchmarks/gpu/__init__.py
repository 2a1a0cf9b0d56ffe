"""The stages of ``ci/gpu``."""
