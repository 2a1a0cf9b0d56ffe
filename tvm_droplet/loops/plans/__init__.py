"""Schedules for a CPU that are written down as a few numbers for each block of a kernel."""
