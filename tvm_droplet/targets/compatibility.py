"""Refuse an installation that would crash later without a word."""

from importlib import metadata

from packaging.version import Version

_REPAIR = "pip install apache-tvm==0.27.0.post1 apache-tvm-ffi==0.1.14.post1"


def check_installation() -> None:
    try:
        tvm, ffi = metadata.version("apache-tvm"), metadata.version("apache-tvm-ffi")
    except metadata.PackageNotFoundError:
        return  # a build from source brings its own FFI
    if Version(tvm).release[:2] == (0, 27) and Version(ffi).release >= (0, 1, 15):
        raise ImportError(f"apache-tvm {tvm} crashes with apache-tvm-ffi {ffi}; run: {_REPAIR}")
