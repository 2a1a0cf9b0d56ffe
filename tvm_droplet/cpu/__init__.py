"""What a CPU offers: its vector unit, its caches, and its instructions for products."""
