"""The Droplet search: `core` is a strategy in itself, and the rest extends it."""
