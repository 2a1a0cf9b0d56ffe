"""Run each from the checkout's root, as in ``python -m benchmarks.models.peers``.

docs/benchmarks.md has the commands, the methods and the figures.
"""

import os

# No run may learn from another, or from the user's, unless it is given a cache of its own.
os.environ.setdefault("TVM_DROPLET_CACHE", "off")
