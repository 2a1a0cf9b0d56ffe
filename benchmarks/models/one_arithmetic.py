"""The command, with one arithmetic for the whole model: the fastest that keeps the tolerance.

A layer that is not faster in it still keeps float32.
"""

import sys
from unittest.mock import patch

from tvm_droplet.cli import main
from tvm_droplet.search.mixtures import MixtureDescent


def only_uniform(descent: MixtureDescent) -> None:
    descent.record.points.clear()
    descent.try_uniform()


with patch.multiple(MixtureDescent, run=only_uniform, survey=lambda _: None):
    sys.exit(main())
