"""The names of a deployment's files."""

import keyword
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from ..compiler.export import check_exportable
from ..errors import InputError

_NEEDED_BY_THE_WHEEL = ("numpy", "ml_dtypes")
_USED_BY_LIBC = ("c", "m", "dl", "rt", "pthread", "timer", "stdio", "stdlib", "stddef", "stdint")
HEADER_MARK = "a model tuned by tvm_droplet"


class Files(NamedTuple):
    folder: Path
    name: str

    @classmethod
    def at(cls, path: Path) -> "Files":
        """Refuses what is bound to fail, and so makes the folder."""
        files, name = cls(path.parent, path.name), path.name
        if not re.fullmatch(r"[A-Za-z]\w{0,63}(?<!_)", name, re.ASCII):
            raise InputError(
                f"cannot deploy as {name!r}: give a folder and a name for C and Python, "
                "of letters, digits and inner underscores, as in dist/my_model"
            )
        if keyword.iskeyword(name) or name in (*sys.stdlib_module_names, *_NEEDED_BY_THE_WHEEL):
            raise InputError(f"cannot deploy as {name!r}: Python has a use for that name")
        if name in _USED_BY_LIBC:
            raise InputError(f"cannot deploy as {name!r}: C has a use for that name")
        try:
            os.makedirs(files.folder, exist_ok=True)
            if files.header.exists() and HEADER_MARK.encode() not in files.header.read_bytes():
                raise InputError(f"will not write over {files.header}: it is not a deployment's")
        except OSError as error:
            raise InputError(f"cannot write to {files.folder}: {error.strerror}") from None
        check_exportable(files.library)
        return files

    @property
    def library(self) -> Path:
        return self.folder / f"lib{self.name}.so"

    @property
    def header(self) -> Path:
        return self.folder / f"{self.name}.h"
