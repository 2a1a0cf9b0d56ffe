"""What tells one version of this package from another, between releases too."""

import hashlib
import os


def _digest_of_sources() -> str:
    # Plain strings, for `pathlib` takes several times as long, and every start pays for this.
    package, digest = os.path.dirname(os.path.dirname(__file__)), hashlib.sha256()
    for folder, inner, names in os.walk(package):
        inner[:] = sorted(name for name in inner if name != "__pycache__")
        for name in sorted(names):
            if name.endswith((".py", ".c", ".h", ".map")):
                with open(path := os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(b"\0%s\0%s" % (os.fsencode(path[len(package) :]), file.read()))
    return digest.hexdigest()


#: At import, or a run that outlasts an upgrade would store its code as the new version's.
PACKAGE_DIGEST = _digest_of_sources()
