"""The user's cache: what one run leaves for the next, whatever its work directory."""
