"""``relax.get_pipeline("droplet_tuning", ...)``."""

from __future__ import annotations

from typing import Any

import tvm

from ..compiler.build import apply_schedules
from ..errors import InputError
from .api import tune

NAME = "droplet_tuning"


def droplet_tuning(**options: Any) -> tvm.transform.Pass:
    """A pass that tunes a Relax module and applies the schedules. It takes `tune`'s options."""

    @tvm.transform.module_pass(opt_level=0, name=NAME)
    def tune_and_apply(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        result = tune(mod, **{"target": tvm.target.Target.current(), **options})
        if result._job.network is None:
            raise InputError(f"{NAME} needs a module with a Relax function")
        return apply_schedules(
            result._job.network.mod, result.database, result._destination.target
        )[0]

    return tune_and_apply
