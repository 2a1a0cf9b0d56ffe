"""``relax.get_pipeline("droplet_tuning", ...)``."""

from typing import Any

import tvm
from tvm import relax

from ..compiler.build import ready_to_build
from ..compiler.variants import schedule
from ..errors import InputError
from ..frontend.relax import entry_of, renamed
from ..targets.target import resolve_target
from .api import tune
from .reading import read_workload

NAME = "droplet_tuning"
_SYNONYMS = {"total_trials": "trials", "max_trials_per_task": "trials_per_task"}


def droplet_tuning(*, cpu_weight_prepack: bool = False, **options: Any) -> tvm.transform.Pass:
    """A pass that tunes a Relax module and applies the schedules.

    It takes `tune`'s options, and those of TVM's ``static_shape_tuning``.
    """
    for theirs, ours in _SYNONYMS.items():
        if theirs in options and ours in options:
            raise InputError(f"give {theirs} or {ours}, not both")
    options = {_SYNONYMS.get(name, name): value for name, value in options.items()}

    @tvm.transform.module_pass(opt_level=0, name=NAME)
    def tune_and_apply(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        spec, remote = options.get("target", tvm.target.Target.current()), bool(options.get("rpc"))
        target = resolve_target(spec, options.get("threads"), remote=remote)
        reading = {name: options[name] for name in ("shapes", "inputs", "seed") if name in options}
        workload = read_workload(mod, target, **reading)
        if workload.model and workload.model.ranges:
            raise InputError(f"{NAME} takes no ranges of sizes: use tune(), and export the result")
        if workload.model is None:
            raise InputError(f"{NAME} needs a module with a Relax function")
        result = tune(workload, **options | {"target": target})
        model = result._workload.model  # noqa: SLF001 (with the choices of the run)
        assert model is not None
        tuned = ready_to_build(schedule(model, result.database, target).mod, target)
        tuned = renamed(tuned, "main", entry := entry_of(mod))
        if "num_input" in mod[entry].attrs:  # the parameters after those are weights
            tuned[entry] = tuned[entry].with_attr("num_input", mod[entry].attrs["num_input"])
        # Constant weights are packed in any case. The flag also promises main_transform_params.
        return relax.transform.LiftTransformParams()(tuned) if cpu_weight_prepack else tuned

    return tune_and_apply
