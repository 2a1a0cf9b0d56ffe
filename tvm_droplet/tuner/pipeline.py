"""``relax.get_pipeline("droplet_tuning", ...)``."""

from typing import Any

import tvm

from ..compiler.build import ready_to_build
from ..compiler.variants import schedule
from ..errors import InputError
from ..targets.target import resolve_target
from .api import tune
from .reading import read_workload

NAME = "droplet_tuning"


def droplet_tuning(**options: Any) -> tvm.transform.Pass:
    """A pass that tunes a Relax module and applies the schedules. It takes `tune`'s options."""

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
        return ready_to_build(schedule(model, result.database, target).mod, target)

    return tune_and_apply
