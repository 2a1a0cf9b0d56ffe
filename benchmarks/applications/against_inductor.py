"""`torch.compile` with our backend and with Inductor, each from empty caches.

It needs PyTorch, onnxscript and transformers. Each model gets a process of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.common.tables import header, row
from tvm_droplet.cache.folder import VARIABLE

#: Its class in transformers, its name, and its tokens if it reads text.
MODELS = {
    "resnet50": ("AutoModel", "microsoft/resnet-50", None),
    "vit": ("AutoModel", "google/vit-base-patch16-224", None),
    "dinov2": ("AutoModel", "facebook/dinov2-small", None),
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", 128),
    "distilbert": ("AutoModel", "distilbert/distilbert-base-uncased", 128),
}
_BACKENDS = "inductor", "tvm_droplet"


def measure(name: str, *, freezing: bool) -> dict[str, object]:
    import torch
    import transformers

    from benchmarks.applications.compare import ratio_in_turns

    kind, repository, tokens = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository).eval()
    torch.manual_seed(0)
    inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    if tokens:
        ids = torch.randint(1000, 20000, (1, tokens))
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    facts: dict[str, object] = {}
    with torch.no_grad():
        torch.compile(lambda x: x + 1, backend="eager")(
            torch.ones(1)
        )  # both pay for Dynamo's start
        expected, calls = model(**inputs)[0], {}
        for backend in _BACKENDS:
            compiled, start = (
                torch.compile(model, backend=backend, options={"freezing": freezing}),
                time.monotonic(),
            )
            calls[backend] = lambda compiled=compiled: compiled(**inputs)[0]
            calls[backend]()
            facts[backend] = time.monotonic() - start
        facts["error"] = float((calls["tvm_droplet"]() - expected).norm() / expected.norm())
        facts["times"] = ratio_in_turns(calls["tvm_droplet"], calls["inductor"])
    return facts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument(
        "--freezing", action="store_true", help="promise both that no weight changes"
    )
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.alone:
        print(json.dumps(measure(*options.names, freezing=options.freezing)))
        return
    header("model", "Inductor compiles in", "ours in", "Inductor, ms", "ours", "ratio", "error")
    for name in options.names or MODELS:
        with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
            environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": theirs, VARIABLE: ours}
            environment["TORCHINDUCTOR_FREEZING"] = str(int(options.freezing))
            command = [
                sys.executable,
                "-m",
                __spec__.name,
                "--alone",
                name,
                *["--freezing"] * options.freezing,
            ]
            facts = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
        our_secs, their_secs, ratio = facts["times"]
        waits = (f"{facts[backend]:.0f} s" for backend in _BACKENDS)
        times = f"{1000 * their_secs:.1f}", f"{1000 * our_secs:.1f}"
        row(name, *waits, *times, ratio, f"{facts['error']:.0e}")


if __name__ == "__main__":
    main()
