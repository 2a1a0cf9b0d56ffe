"""The command, with one arithmetic for the whole model: the fastest that keeps the tolerance.

A layer that is not faster in it still keeps float32.
"""

from tvm_droplet.cli import main
from tvm_droplet.experience.mixtures import Mixtures
from tvm_droplet.search.mixtures import MixtureDescent


def only_uniform(descent: MixtureDescent) -> None:
    record: Mixtures = descent.record
    uniform = [dict.fromkeys(layers, name) for name, layers in record.savings.items()]
    record.points[:] = [point for point in record.points if point.mixture in uniform]


if __name__ == "__main__":
    MixtureDescent.run = MixtureDescent.survey = only_uniform
    raise SystemExit(main())
