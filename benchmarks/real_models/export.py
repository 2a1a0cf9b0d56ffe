"""Export well-known models with both of PyTorch's exporters, for ``verify.py``.

It needs PyTorch, onnxscript, transformers, timm and torchvision. Files that exist are kept.
"""

from __future__ import annotations

import argparse
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the exporters may load ONNX Runtime
import torch
import transformers

FOLDER = Path(__file__).parents[1] / "runs" / "exports"
EXPORTERS = {"dynamo": True, "torchscript": False}
Example = tuple[torch.nn.Module, dict[str, torch.Tensor]]


class Plain(torch.nn.Module):
    """A model that takes tensors by position, and returns tensors."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., object]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *tensors: torch.Tensor) -> object:
        return self.call(self.model, *tensors)


def pretrained(kind: str, name: str, **settings: object) -> torch.nn.Module:
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **settings)


def by_name(model: torch.nn.Module, inputs: dict[str, torch.Tensor], **settings: object) -> Example:
    def call(model: torch.nn.Module, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = model(**dict(zip(inputs, tensors, strict=True)), **settings)
        return tuple(value for value in outputs.values() if isinstance(value, torch.Tensor))

    return Plain(model, call), inputs


def tokens(count: int) -> torch.Tensor:
    return torch.randint(100, (1, count))


def text(count: int) -> dict[str, torch.Tensor]:
    return {"input_ids": tokens(count), "attention_mask": torch.ones(1, count, dtype=torch.int64)}


def with_cache(name: str, held: int = 31) -> Example:
    """One step of decoding."""
    model = pretrained("AutoModelForCausalLM", name)
    with torch.no_grad():
        layers = model(tokens(held), use_cache=True).past_key_values.layers
    inputs = text(held + 1) | {"input_ids": tokens(1)}
    for number, layer in enumerate(layers):
        inputs |= {f"key_{number}": layer.keys, f"value_{number}": layer.values}

    def call(
        model: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor, *past: torch.Tensor
    ) -> object:
        cache = transformers.DynamicCache()
        for number in range(len(past) // 2):
            cache.update(past[2 * number], past[2 * number + 1], number)
        logits = model(ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    return Plain(model, call), inputs


def whisper(part: str) -> Example:
    model = getattr(pretrained("AutoModel", "openai/whisper-tiny"), part)
    if part == "encoder":
        return by_name(model, {"input_features": torch.randn(1, 80, 3000)})
    inputs = {"input_ids": tokens(16), "encoder_hidden_states": torch.randn(1, 1500, 384)}
    return by_name(model, inputs, use_cache=False)


def of_images(kind: str, name: str, size: int = 224) -> Example:
    return by_name(pretrained(kind, name), {"pixel_values": torch.randn(1, 3, size, size)})


def seeded(name: str, **settings: object) -> Example:
    import torchvision

    def call(model: torch.nn.Module, image: torch.Tensor) -> torch.Tensor:
        result = model(image)
        return result["out"] if isinstance(result, dict) else result

    model = torchvision.models.get_model(name, weights=None, **settings)
    # As they are initialised, these would scale most layers' work down to nothing.
    for part in model.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.momentum = None
        if hasattr(part, "layer_scale"):
            torch.nn.init.constant_(part.layer_scale, 0.5)
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return Plain(model, call), {"image": torch.randn(1, 3, 224, 224)}


def lstm() -> Example:
    model = torch.nn.LSTM(128, 256, num_layers=2, bidirectional=True)
    return Plain(model, lambda layers, x: layers(x)[0]), {"x": torch.randn(100, 1, 128)}


MODELS: dict[str, Callable[[], Example]] = {
    "distilbert": lambda: by_name(
        pretrained("AutoModel", "distilbert/distilbert-base-uncased"), text(128)
    ),
    "distilgpt2": partial(with_cache, "distilbert/distilgpt2"),
    "t5_small": lambda: by_name(
        pretrained("AutoModelForSeq2SeqLM", "google-t5/t5-small", attn_implementation="eager"),
        text(64) | {"decoder_input_ids": tokens(16)},
        use_cache=False,
    ),
    "whisper_encoder": partial(whisper, "encoder"),
    "whisper_decoder": partial(whisper, "decoder"),
    "wav2vec2": lambda: by_name(
        pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h"),
        {"input_values": torch.randn(1, 16000)},
    ),
    "vit_base": partial(
        of_images, "AutoModelForImageClassification", "google/vit-base-patch16-224"
    ),
    "dinov2_small": partial(of_images, "AutoModel", "facebook/dinov2-small"),
    "detr": partial(of_images, "AutoModelForObjectDetection", "facebook/detr-resnet-50", 320),
    "smollm2": partial(with_cache, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "convnext": partial(seeded, "convnext_tiny"),
    "efficientnet": partial(seeded, "efficientnet_b0"),
    "mobilenet_v3": partial(seeded, "mobilenet_v3_large"),
    "swin": partial(seeded, "swin_t"),
    "deeplab_v3": partial(seeded, "deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "lstm": lstm,
}


def named_axes(inputs: dict[str, torch.Tensor]) -> dict[str, dict[int, str]]:
    """Those of a text model that may vary."""
    has_cache = "key_0" in inputs
    names = {"input_ids": "sequence", "attention_mask": "total" if has_cache else "sequence"}
    return {
        key: {0: "batch", 1: names[key]} if key in names else {0: "batch", 2: "past"}
        for key in inputs
    }


def export(
    name: str, exporter: str, *, is_dynamic: bool = False, make: Callable[[], Example] | None = None
) -> None:
    folder = FOLDER / f"{name},{exporter}{',dynamic' * is_dynamic}"
    draft = folder.with_name(f"{folder.name},draft")
    if folder.exists():
        return
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    torch.manual_seed(0)
    model, inputs = (make or MODELS[name])()
    settings = {"input_names": list(inputs), "dynamo": EXPORTERS[exporter], "verbose": False}
    if is_dynamic:
        # PyTorch takes a size of 1 in the example for a constant.
        inputs = {key: torch.cat([x, x]) for key, x in inputs.items()}
        if "key_0" in inputs:
            for key in "input_ids", "attention_mask":
                inputs[key] = torch.cat([inputs[key], inputs[key][:, :1].repeat(1, 2)], 1)
        axes = named_axes(inputs)
        by_position = {"dynamic_shapes": (tuple(axes.values()),)}
        settings |= by_position if EXPORTERS[exporter] else {"dynamic_axes": axes}
    torch.onnx.export(model.eval(), tuple(inputs.values()), draft / "model.onnx", **settings)
    draft.rename(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=list(EXPORTERS))
    parser.add_argument("--dynamic", action="store_true", help="for text: any batch and length")
    options = parser.parse_args()
    for name in options.models:
        for exporter in options.exporters:
            try:
                export(name, exporter, is_dynamic=options.dynamic)
            except Exception as error:
                reason = str(error).strip().partition("\n")[0]
                print(f"{name} cannot be exported with {exporter}: {reason}", flush=True)


if __name__ == "__main__":
    main()
