"""The Droplet paper's experiment."""
