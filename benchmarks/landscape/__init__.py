"""Searches that run against stored timings, so that all of them see the same machine."""
