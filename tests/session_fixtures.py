"""Sessions whose compiler runs in this process, under a clock that a test sets."""

import contextlib
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from model_fixtures import parsed

from tvm_droplet.cache.folder import MACHINES, OBJECTS, VARIABLE, private_folder
from tvm_droplet.parts import timing
from tvm_droplet.parts.planner import make_plan
from tvm_droplet.session import compiling


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def perceptron(rows="rows", seed=0):
    text = f"(float[{rows}, 16] x) => (float[{rows}, 96] y) {{ h = MatMul(x, w)  y = Tanh(h) }}"
    return parsed(text, w=normal(16, 96, seed=seed))


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Without plans, but with the kernels that other tests have compiled."""
    objects, folder = private_folder(OBJECTS), tmp_path / "cache"
    folder.mkdir(0o700)
    (folder / OBJECTS).symlink_to(objects)
    (folder / MACHINES).touch()
    monkeypatch.setenv(VARIABLE, str(folder))
    return folder


@pytest.fixture
def compiler(own_cache):
    """It has the `requests` so far. `ours` gives our time, where ONNX Runtime takes 1."""
    state = SimpleNamespace(requests=[], ours=lambda call: 0.5, rough_secs=1e-3)

    def start(folder):
        def plan(request):
            state.requests.append(request)
            return make_plan(request, folder, lambda _: None)

        return contextlib.nullcontext(SimpleNamespace(plan=plan))

    def compared(ours, theirs, _):
        ours(), theirs()
        return timing.Comparison(state.ours(ours), 1.0)

    with (
        patch.object(compiling, "Compiler", start),
        patch.multiple(timing, compared=compared, secs_of=lambda _: state.rough_secs),
    ):
        yield state
