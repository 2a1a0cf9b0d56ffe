"""Points, moves and the descent. It imports nothing else of this package."""
