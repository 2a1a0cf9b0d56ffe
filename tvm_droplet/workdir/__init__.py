"""What a run stores. docs/work-directory.md gives the format."""
