"""Object files that earlier runs have compiled, in the user's cache folder."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence

import tvm
import tvm_ffi

from ..cache.folder import OBJECTS, private_folder, read_entry, trim, write_entry
from ..cache.version import PACKAGE_DIGEST

_MOST_BYTES = 1 << 28  # a kernel has some 10 KB, and a large model 1 or 2 MB
_STORES_PER_TRIM = 256  # a trim looks at every entry
_COMPILER = f"{tvm.__version__} {tvm_ffi.__version__} {PACKAGE_DIGEST}"
_stores = itertools.count()


def cached(recipe: Sequence[str], compile_it: Callable[[], bytes]) -> bytes:
    """What `compile_it` gives, or gave in an earlier run.

    Beside the versions of TVM and of this package, the `recipe` must hold all that decides that.
    """
    if (folder := private_folder(OBJECTS)) is None:
        return compile_it()
    path = folder / hashlib.sha256(json.dumps([_COMPILER, *recipe]).encode()).hexdigest()
    if (code := read_entry(path)) is None:
        code = compile_it()
        with contextlib.suppress(OSError):
            write_entry(path, code)
            if next(_stores) % _STORES_PER_TRIM == 0:
                trim(folder, _MOST_BYTES)
    return code


def pass_config() -> str | None:
    """The current one, for a recipe. `None` if it holds objects, such as a user's own pass."""
    config = dict(tvm.transform.PassContext.current().config)
    if all(isinstance(value, bool | int | float | str) for value in config.values()):
        return json.dumps(config, sort_keys=True)
    return None
