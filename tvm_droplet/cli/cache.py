"""Show what the cache holds, or clear it."""

import contextlib
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..cache.folder import MACHINES, OBJECTS, OFF, SESSIONS, VARIABLE, cache_folder, entries_in
from ..cache.machines import Machine, read_machine
from ..errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="work directories stay as they are")


def run(args: Namespace) -> None:
    if (folder := cache_folder()) is None:
        print(f"there is no cache: set {VARIABLE} to a folder, and not to '{OFF}'")
        return
    machines, objects, sessions = (entries_in(folder / x) for x in (MACHINES, OBJECTS, SESSIONS))
    if args.clear:
        try:
            for path in machines + objects + sessions:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot remove {error.filename}: {error.strerror}") from None
        print(f"cleared {folder}")
        return
    print(folder)
    for machine in filter(None, map(read_machine, machines)):
        print(f"  {_described(machine)}")
    size = _megabytes(machines + objects + sessions)
    print(f"  {len(objects)} compiled object(s); {size:.1f} MB in all")
    if sessions:
        print(f"  {_megabytes(sessions):.1f} MB of that for InferenceSession and torch.compile")


def _described(machine: Machine) -> str:
    experience = machine.experience
    tuned = sum(
        any([x.settings, x.plan, x.nest_plan, x.decisions]) for x in experience.kernels.values()
    )
    prefetches, streams, unroll, room = experience.habits
    fetching = "not prefetched" if not prefetches else "streamed" if streams else "prefetched"
    habits = f"weights {fetching}, sums unrolled {unroll}x, blocks {room:.2g}x the usual"
    state = "measured" if experience.is_probed else "assumed"
    return f"{machine.cpu}, {machine.threads} thread(s): {tuned} tuned kernel(s); {state}: {habits}"


def _megabytes(paths: list[Path]) -> float:
    total = 0
    for path in paths:
        with contextlib.suppress(OSError):  # another run may have trimmed it
            total += path.stat().st_size
    return total / 1e6
