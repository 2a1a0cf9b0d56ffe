"""A run's use of what the cache knows of this machine."""

import contextlib
from collections.abc import Iterator

from tvm.target import Target

from ..cache.machines import Memory
from ..experience.experience import Experience
from ..frontend.model import Imported
from ..graph.convolutions import CONVOLUTIONS, TRANSPOSED
from ..graph.relax_graph import constant_bytes, operators_of
from ..program.models import has_native_runtime
from ..report.progress import Progress
from .probe import probe

_LEAST_WEIGHT_BYTES = 1 << 20  # a smaller model is not worth the seconds of a probe


class Remembering:
    def __init__(
        self, target: Target, progress: Progress, *, is_here: bool, has_trials: bool
    ) -> None:
        """A model that `has_trials` is its own probe."""
        self._target, self._progress, self._has_trials = target, progress, has_trials
        self._memory = Memory.of(target) if is_here else None
        self._stored = self._memory.recall() if self._memory else Experience()
        #: It grows during the run.
        self.experience = self._stored.copy()

    def so_far(self, model: Imported | None = None) -> Experience | None:
        """A copy that stays as it is, for the starts of this model or of some kernels."""
        if self._memory is None:
            return None
        if (
            model
            and not (self.experience.is_probed or self._has_trials)
            and self._has_layers(model)
        ):
            with self._progress.stage("measuring this CPU, once"), self.keeping():
                probe(self.experience, self._target)
        return self.experience.copy()

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """What has been learnt holds, however the run ends."""
        try:
            yield
        finally:
            if self._memory and self.experience != self._stored:
                self._memory.keep(self.experience, self._stored)
                self._stored = self.experience.copy()

    def _has_layers(self, model: Imported) -> bool:
        has_products = bool(operators_of(model.mod) & {"matmul", *CONVOLUTIONS, *TRANSPOSED})
        is_large = constant_bytes(model.mod) >= _LEAST_WEIGHT_BYTES
        return has_products and is_large and has_native_runtime(self._target)
