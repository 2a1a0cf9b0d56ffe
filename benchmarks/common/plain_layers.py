"""A model's layers as TVM writes them, for the comparisons of searches among TVM's schedules."""

from __future__ import annotations

from unittest.mock import patch

import tvm_droplet
from tvm_droplet.compiler import lowering, passes
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.tuner.workload import Workload


def without_templates(source: object) -> Workload:
    def forms(*arguments: object) -> list[passes.Form]:
        return [form for form in passes.forms_for(*arguments) if not form.templates]

    with patch.object(lowering, "forms_for", forms):
        return read_workload(source, tvm_droplet.host_target())
