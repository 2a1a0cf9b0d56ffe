"""Write the files that `compare` takes, with the tools that people use for them.

It needs PyTorch, onnxruntime-genai, optimum-onnx and flite, and not this package. The two
exporters may want different versions of transformers, so --optimum can name another environment's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

FILES = Path(__file__).parents[1] / "runs" / "exports" / "decoders"
SMOL, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
_RATE = 16_000
_SPEECH = (
    "The old bridge over the river was closed all winter, so the children had to walk three miles "
    "to school. Nobody complained, because the path went past the bakery. Every morning the baker "
    "left a basket of warm bread outside his door. When the spring came, the town repaired the "
    "bridge and held a party on it. But most of the children still took the long way, and some "
    "of their parents began to come along. The baker bought a second basket, and by the end "
    "of the summer he had opened a small shop on the other side of the water."
)


def write_speech(path: Path) -> None:
    """Whisper's features of half a minute of it."""
    from scipy import signal
    from scipy.io import wavfile
    from transformers import WhisperFeatureExtractor

    with tempfile.TemporaryDirectory() as folder:
        sound = Path(folder, "speech.wav")
        subprocess.run(["flite", "-voice", "slt", "-o", sound, "-t", _SPEECH], check=True)
        rate, samples = wavfile.read(sound)
    samples = signal.resample_poly(samples / 2**15, _RATE, rate)
    extractor = WhisperFeatureExtractor.from_pretrained(WHISPER)
    np.save(path, extractor(samples, sampling_rate=_RATE, return_tensors="np").input_features)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimum", default="optimum-cli")
    args = parser.parse_args()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # both exporters load ONNX Runtime
    FILES.mkdir(parents=True, exist_ok=True)
    for precision in "int4", "fp32":
        if not (folder := FILES / f"smollm2,{precision}").exists():
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", SMOL]
            options = ["-o", folder, "-p", precision, "-e", "cpu", "-c", FILES / "downloads"]
            subprocess.run([*builder, *options, "--extra_options", "hf_token=false"], check=True)
    if not (folder := FILES / "whisper").exists():
        subprocess.run([args.optimum, "export", "onnx", "-m", WHISPER, folder], check=True)
    write_speech(FILES / "speech.npy")


if __name__ == "__main__":
    main()
