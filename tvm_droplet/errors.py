"""The errors that reach users as one line, without a traceback."""


class InputError(ValueError):
    """The user's workload, file or option cannot be used. Exit status 2."""


class TuningError(RuntimeError):
    """The input was fine, but tuning, checking or exporting failed. Exit status 1."""
