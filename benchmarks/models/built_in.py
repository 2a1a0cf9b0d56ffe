"""The graphs that come with the onnx package compile and verify after a short tuning."""

import argparse

from benchmarks.common.kept import forget
from benchmarks.common.tables import header, row
from benchmarks.models.libraries import FOLDER, Tuned
from tvm_droplet.zoo.built import BUILDERS
from tvm_droplet.zoo.models import MODELS

SHIPPED = [name for name in MODELS if name not in (*BUILDERS, "googlenet")]  # it has two names
TRIALS = 16
LABEL = f"droplet,trials={TRIALS}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=SHIPPED, metavar="NAME")
    parser.add_argument("--fresh", action="store_true", help="forget the runs that are done")
    options = parser.parse_args()
    if options.fresh:
        forget(FOLDER, *(f"{model}/{LABEL}" for model in options.models))
    header("compiled and verified", "tasks", "tuned")
    for model in options.models:
        # The command fails unless the library agrees with ONNX Runtime.
        run = Tuned(model, LABEL).by_command("--trials", TRIALS)
        row(model, len(run.tasks), run.tuned_tasks)


if __name__ == "__main__":
    main()
