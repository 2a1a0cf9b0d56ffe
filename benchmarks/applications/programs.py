"""Each program opens its model with whatever stands in `onnxruntime.InferenceSession`'s place.

It gives one piece of work, whose result is a list of arrays.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download, snapshot_download

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "benchmarks" / "runs" / "applications"
Work = Callable[[], list[np.ndarray]]

_QUERY = "May I distribute a changed version of the work?"
_SPOKEN = (
    "The birch canoe slid on the smooth planks, and we glued the sheet to the dark background."
)


def passages() -> list[str]:
    """Of mixed lengths, from a text that never changes: the licence."""
    paragraphs = (" ".join(x.split()) for x in re.split(r"\n\s*\n", (ROOT / "LICENSE").read_text()))
    return [text for text in paragraphs if text][:32]


def _exported(kind: type, name: str) -> object:
    """sentence-transformers exports a model the first time."""
    folder = FOLDER / name.rpartition("/")[2]
    if not folder.exists():
        kind(name, backend="onnx", model_kwargs={"export": True}).save_pretrained(str(folder))
    return kind(str(folder), backend="onnx", model_kwargs={"provider": "CPUExecutionProvider"})


def embedding(texts: list[str]) -> Work:
    from sentence_transformers import SentenceTransformer

    model = _exported(SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2")
    return lambda: [model.encode(texts)]


def reranking() -> Work:
    from sentence_transformers import CrossEncoder

    model = _exported(CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2")
    return lambda: [model.predict([(_QUERY, text) for text in passages()])]


def minilm_folder() -> str:
    return snapshot_download(
        "Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"]
    )


def fastembed() -> Work:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    if all(model["model"] != name for model in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(
            name, PoolingType.MEAN, True, ModelSource(hf=name), 384, model_file="onnx/model.onnx"
        )
    model, texts = TextEmbedding(name, specific_model_path=minilm_folder()), passages()
    return lambda: [np.stack(list(model.embed(texts)))]


def piper() -> Work:
    """Without noise, so that two runs say the same."""
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", x) for x in (name, f"{name}.json"))
    )
    settings = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return lambda: [chunk.audio_float_array for chunk in voice.synthesize(_SPOKEN, settings)]


def kokoro() -> Work:
    """With a style of zeros. The last bits decide its phases, so this gives a log spectrogram."""
    from kokoro_onnx import Kokoro
    from scipy import signal

    np.savez(voices := FOLDER / "voices.npz", plain=np.zeros((510, 1, 256), "float32"))
    model = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    speaker = Kokoro(model, str(voices))

    def speak() -> list[np.ndarray]:
        samples, _ = speaker.create(_SPOKEN, "plain", trim=False)
        return [np.log(np.abs(signal.stft(samples, nperseg=1024)[2]) + 1e-4)]

    return speak


def detector(name: str) -> Work:
    """`detectors.py` makes its files."""
    session = onnxruntime.InferenceSession(FOLDER / f"{name}.onnx")
    images = np.load(FOLDER / f"{name}.npy")

    def detect(image: np.ndarray) -> list[np.ndarray]:
        boxes, scores, labels = session.run(None, {"image": image})
        order = np.lexsort([boxes.sum(axis=1), labels])  # scores within 1e-6 may swap their places
        return [boxes[order], scores[order], labels[order]]

    return lambda: [x for image in images for x in detect(image)]


def pipeline(kind: str, rows: int) -> Work:
    """One of scikit-learn's, on its digits."""
    from skl2onnx import to_onnx
    from sklearn import datasets, ensemble, linear_model, neural_network, preprocessing
    from sklearn.pipeline import make_pipeline

    images, labels = datasets.load_digits(return_X_y=True)
    images, path = images.astype("float32"), FOLDER / f"{kind}.onnx"
    if not path.exists():
        classifier = {
            "linear": linear_model.LogisticRegression(),
            "forest": ensemble.RandomForestClassifier(random_state=0),
            "perceptron": neural_network.MLPClassifier((256, 256), random_state=0),
        }[kind]
        model = make_pipeline(preprocessing.StandardScaler(), classifier).fit(images, labels)
        path.write_bytes(to_onnx(model, images, options={"zipmap": False}).SerializeToString())
    session, feeds = onnxruntime.InferenceSession(path), {"X": images[:rows]}
    return lambda: session.run(None, feeds)


PROGRAMS: dict[str, Callable[[], Work]] = {
    "embedding": partial(embedding, passages()),
    "embedding_one": partial(embedding, [_QUERY]),
    "reranking": reranking,
    "fastembed": fastembed,
    "piper": piper,
    "kokoro": kokoro,
    "ssdlite": partial(detector, "ssdlite"),
    "retinanet": partial(detector, "retinanet"),
    "linear": partial(pipeline, "linear", 1),
    "forest": partial(pipeline, "forest", 256),
    "perceptron": partial(pipeline, "perceptron", 1024),
    "perceptron_one": partial(pipeline, "perceptron", 1),
}
