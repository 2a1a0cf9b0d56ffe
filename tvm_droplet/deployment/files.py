"""The names of a deployment's files."""

import os
from pathlib import Path
from typing import NamedTuple

from ..compiler.export import check_exportable
from ..errors import InputError
from ..targets.linker import find_linker
from .names import as_in_a_wheel, is_our_header, require_free_name


class Files(NamedTuple):
    folder: Path
    name: str

    @classmethod
    def at(cls, path: Path, cc: str | None) -> "Files":
        """Refuses what is bound to fail, and so makes the folder."""
        files, name = cls(path.parent, path.name), path.name
        require_free_name(name, find_linker(cc))
        try:
            os.makedirs(files.folder, exist_ok=True)
            if files.header.exists() and not is_our_header(files.header):
                raise InputError(f"will not write over {files.header}: it is not a deployment's")
            for other in files.folder.glob("*.h"):
                is_namesake = as_in_a_wheel(other.stem) == as_in_a_wheel(name)
                if is_namesake and other != files.header and is_our_header(other):
                    raise InputError(
                        f"cannot deploy as {name!r} beside {other.stem!r}: to pip they are one name"
                    )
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
