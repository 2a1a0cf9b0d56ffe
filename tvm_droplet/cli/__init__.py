"""The command: parsing and printing, with one file for each subcommand."""

from .entry import main

__all__ = ["main"]
