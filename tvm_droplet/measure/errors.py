"""Why a candidate has no time. MetaSchedule gets the text, and our own parts go by the type."""

import signal


class MeasureError(Exception):
    """A candidate could not be built or timed."""


class WorkerError(MeasureError):
    """A call raised, or its worker crashed, hung or outgrew its memory."""

    def __init__(self, message: str, killed_by: signal.Signals | None = None) -> None:
        super().__init__(message)
        self.killed_by = killed_by


class BadKernel(MeasureError):
    """The fault is the kernel's own, and would come again."""


class WrongOutput(BadKernel):
    pass


class NotMeasured(MeasureError):
    """It says nothing of the kernel, which a later run may try again."""


class OutOfTime(NotMeasured):
    def __init__(self) -> None:
        super().__init__("not measured: the run's time was up")
