"""Ten models, trained where weights can be had, each with real inputs, for ``models.tolerance``.

Each gets a folder with ``examples`` to tune on, and ``fresh`` ones from other sources. It needs
what ``export.py`` does, scikit-image for its photographs, and espeak-ng to speak for Whisper.
"""

from __future__ import annotations

import argparse
import io
import re
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import skimage
import timm
import transformers
from PIL import Image
from scipy import signal
from scipy.io import wavfile

from benchmarks.real_models import export

FOLDER = export.FOLDER.parent / "examples"
COUNT = 16
_DOCS = Path(__file__).parents[2] / "docs"
_TIMM = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "densenet121": "densenet121.ra_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
    "convnext": "convnext_tiny.fb_in1k",
}
_PHOTOGRAPHS = {
    "examples": "astronaut.png coffee.png rocket.jpg coins.png ihc.png brick.png page.png "
    "retina.jpg",
    "fresh": "chelsea.png motorcycle_left.png camera.png hubble_deep_field.jpg grass.png text.png "
    "clock_motion.png moon.png",
}
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SIDE, _TOKENS, _RATE = 224, 128, 16_000
Feeds = Iterator[dict[str, np.ndarray]]


def images(name: str, statistics: tuple, part: str) -> Feeds:
    """Square crops of at least half a photograph's height."""
    rng, files = np.random.default_rng(0), _PHOTOGRAPHS[part].split()
    for number in range(COUNT):
        path = Path(skimage.__file__).parent / "data" / files[number % len(files)]
        image = Image.open(path).convert("RGB")
        side = int(min(image.size) * rng.uniform(0.5, 1))
        left, top = (int(rng.integers(size - side + 1)) for size in image.size)
        pixels = np.asarray(image.resize((_SIDE, _SIDE), box=(left, top, left + side, top + side)))
        values = (pixels / 255 - statistics[0]) / statistics[1]
        yield {name: values.transpose(2, 0, 1)[None].astype("float32", order="C")}


def paragraphs(part: str) -> list[str]:
    """Of this project's manual. The two parts take its pages by turns."""
    pages = sorted(_DOCS.glob("*.md"))[part == "fresh" :: 2]
    blocks = (block for page in pages for block in page.read_text().split("\n\n"))
    prose = [" ".join(x.split()) for x in blocks if len(x) > 200 and re.match(r"[A-Z]", x)]
    return [prose[at] for at in np.random.default_rng(0).permutation(len(prose))[:COUNT]]


def texts(part: str) -> Feeds:
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for text in paragraphs(part):
        settings = {"padding": "max_length", "truncation": True, "max_length": _TOKENS}
        yield dict(tokenizer(text, return_tensors="np", return_token_type_ids=True, **settings))


def speech(part: str) -> Feeds:
    features = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    voice = "en-us" if part == "fresh" else "en-gb"
    for text in paragraphs(part):
        command = ["espeak-ng", "-v", voice, "--stdin", "--stdout"]
        sound = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
        rate, samples = wavfile.read(io.BytesIO(sound))
        wave = signal.resample_poly(samples / 2**15, _RATE, rate)
        yield dict(features(wave, sampling_rate=_RATE, return_tensors="np"))


def trained(name: str) -> export.Example:
    model = timm.create_model(_TIMM[name], pretrained=True)
    image = export.torch.randn(1, 3, _SIDE, _SIDE)
    return export.Plain(model, lambda layers, x: layers(x)), {"image": image}


FEEDS: dict[str, Callable[[str], Feeds]] = {
    **dict.fromkeys(_TIMM, partial(images, "image", _IMAGENET)),
    "squeezenet": partial(images, "data_0", _IMAGENET),
    "minilm": texts,
    "vit_base": partial(images, "pixel_values", (0.5, 0.5)),
    "whisper_encoder": speech,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=FEEDS, default=list(FEEDS))
    for name in parser.parse_args().models:
        if name in _TIMM:
            export.export(f"{name},trained", "dynamo", make=partial(trained, name))
        elif name in export.MODELS:
            export.export(name, "dynamo")
        for part in _PHOTOGRAPHS:
            (folder := FOLDER / name / part).mkdir(parents=True, exist_ok=True)
            for number, feed in enumerate(FEEDS[name](part)):
                np.savez(folder / f"{number:02}.npz", **feed)


if __name__ == "__main__":
    main()
