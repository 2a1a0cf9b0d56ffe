"""A wheel with the library, and those of this package's modules that call one."""

import base64
import hashlib
import zipfile
from pathlib import Path

from ..program.linking import glibc_of
from ..program.source import render
from ..runtime.metadata import read_metadata
from .files import Files
from .names import WHEEL_MARK, as_in_a_wheel

_PACKAGE = Path(__file__).parents[1]
_RUNTIME = (
    "__init__",
    "carried",
    "conversion",
    "cores",
    "deployed",
    "dimensions",
    "library",
    "metadata",
    "partial_calls",
    "snapshot",
    "state",
    "tensors",
)
_MODULES = ["errors.py", *(f"runtime/{name}.py" for name in _RUNTIME)]


def write_wheel(files: Files) -> Path:
    """Its version is a digest, or pip would keep an older model that is installed."""
    name, metadata = files.name, read_metadata(files.library)
    specs = [spec for function in metadata.functions for spec in function.inputs + function.outputs]
    needs_ml_dtypes = any(spec.numpy_dtype.isbuiltin != 1 for spec in specs)
    contents = {f"{name}/{module}": (_PACKAGE / module).read_bytes() for module in _MODULES}
    contents |= {f"{name}/{path.name}": path.read_bytes() for path in (files.library, files.header)}
    entry = render("package.txt", name=name)
    contents[f"{name}/__init__.py"] = entry.encode()
    record = "".join(map(_record_line, contents.items()))
    version = f"0+h{hashlib.sha256(record.encode()).hexdigest()[:10]}"
    glibc = glibc_of(files.library).replace(".", "_")
    tag = f"py3-none-{f'manylinux_{glibc}' if glibc else 'linux'}_{metadata.architecture}"
    stem = f"{as_in_a_wheel(name)}-{version}"
    requirements = ["numpy>=1.26", "ml_dtypes"] if needs_ml_dtypes else ["numpy>=1.26"]
    about = {
        f"{stem}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nRequires-Python: >=3.10\n"
            + "".join(f"Requires-Dist: {package}\n" for package in requirements)
        ).encode(),
        f"{stem}.dist-info/WHEEL": (
            f"Wheel-Version: 1.0\n{WHEEL_MARK}\nRoot-Is-Purelib: false\nTag: {tag}\n"
        ).encode(),
    }
    record += "".join(map(_record_line, about.items())) + f"{stem}.dist-info/RECORD,,\n"
    path = files.folder / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:  # weights hardly compress
        for member, data in (contents | about).items():
            wheel.writestr(member, data)
        wheel.writestr(f"{stem}.dist-info/RECORD", record)
    return path


def wheels_in(files: Files) -> list[Path]:
    wheels, name = files.folder.glob("*-0+h*-py3-none-*.whl"), as_in_a_wheel(files.name)
    return [path for path in wheels if as_in_a_wheel(path.name.partition("-")[0]) == name]


def _record_line(member: tuple[str, bytes]) -> str:
    name, data = member
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(data)}\n"
