"""Times as people read them."""


def latency(secs: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if secs >= 0.9995 * size:
            return f"{secs / size:.3g} {unit}"
    return f"{secs * 1e9:.3g} ns"


def duration(secs: float) -> str:
    minutes, seconds = divmod(round(secs), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def printable(name: str) -> str:
    """A name may hold anything, and must not steer a terminal."""
    return name if name.isprintable() else ascii(name)
