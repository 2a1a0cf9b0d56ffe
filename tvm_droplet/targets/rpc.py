"""The servers behind one key of a stock TVM RPC tracker."""

import contextlib
import os
import socket
import struct
import time
import uuid
from dataclasses import dataclass

from tvm.rpc import RPCSession, TrackerSession
from tvm.rpc.base import RPC_TRACKER_MAGIC, recvall
from tvm.runtime import Module
from tvm.s_tir.meta_schedule.runner import RPCConfig

from ..errors import InputError, TuningError, cause, suggest

WAIT_SECS = 180.0  # for a server, before a run or an export stops
POLL_SECS = 0.2
_ANSWER_SECS = 3.0


@dataclass(frozen=True)
class Tracker:
    host: str
    port: int
    key: str

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def free_servers(self) -> int:
        """A tracker that is down has none; its servers report again when it is back."""
        try:
            with self._session() as session:
                return int(session.summary()["queue_info"].get(self.key, {}).get("free", 0))
        except OSError:
            return 0

    def request(self, lease_secs: float) -> RPCSession:
        """Take a free server, which ends the session itself after `lease_secs`."""
        with self._session() as session:
            return session.request(self.key, session_timeout=lease_secs, max_retry=1)

    def wait_for_server(self, lease_secs: float) -> RPCSession:
        deadline = time.monotonic() + WAIT_SECS
        while time.monotonic() < deadline:
            if self.free_servers():
                with contextlib.suppress(OSError, RuntimeError):  # another client was quicker
                    return self.request(lease_secs)
            time.sleep(POLL_SECS)
        raise TuningError(self.describe_wait())

    def describe_wait(self) -> str:
        return f"no server with the key '{self.key}' was free at {self} for {WAIT_SECS:g} s"

    def require_key(self) -> None:
        try:
            with self._session() as session:
                servers = session.summary()["server_info"]
        except (OSError, UnicodeError) as error:
            raise InputError(f"no RPC tracker answers at {self}: {cause(error)}") from None
        keys = sorted({server["key"].removeprefix("server:") for server in servers})
        if self.key not in keys:
            known = f"its keys are {', '.join(keys)}" if keys else "it has no servers at all"
            raise InputError(
                f"the tracker at {self} has no server with the key '{self.key}': {known}"
                + suggest(self.key, keys)
            )

    def _session(self) -> contextlib.closing[TrackerSession]:
        return contextlib.closing(_ImpatientSession((self.host, self.port)))


def tracker_from(rpc: object) -> Tracker | None:
    """Read ``rpc=``, and refuse a tracker that is out of reach or has no such key."""
    if rpc is None or isinstance(rpc, Tracker):
        return rpc
    if isinstance(rpc, RPCConfig):
        rpc = rpc.tracker_host, rpc.tracker_port, rpc.tracker_key
    match rpc:
        case (str(host), int(port), str(key)) if host and key and 0 < port < 1 << 16:
            tracker = Tracker(host, port, key)
        case _:
            raise InputError(f"rpc must be (host, port, key) or an RPCConfig, not {rpc!r}")
    tracker.require_key()
    return tracker


def load_remotely(session: RPCSession, path: str | os.PathLike[str]) -> Module:
    # The loader remembers names, and would return the code of an earlier upload.
    name = f"{uuid.uuid4().hex}-{os.path.basename(path)}"
    session.upload(os.fspath(path), name)
    return session.load_module(name)


class _ImpatientSession(TrackerSession):
    """The stock one retries a refusal for a minute, and waits on silence for ever."""

    def _connect(self) -> None:
        greeting = struct.pack("<i", RPC_TRACKER_MAGIC)
        self._sock = socket.create_connection(self._addr, _ANSWER_SECS)
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sock.sendall(greeting)
        if recvall(self._sock, len(greeting)) != greeting:
            raise ConnectionError("something else listens there")
