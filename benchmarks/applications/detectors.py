"""Export torchvision's detectors, each with its NonMaxSuppression.

The detectors' weights are seeded. It needs PyTorch, torchvision and scikit-image.
"""

import os
import warnings
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the exporter may load ONNX Runtime
import numpy as np
import skimage
import torch
import torchvision

FOLDER = Path(__file__).parents[1] / "runs" / "applications"
_DETECTORS = {
    "ssdlite": ("ssdlite320_mobilenet_v3_large", 320, {}),
    "retinanet": ("retinanet_resnet50_fpn_v2", 480, {"min_size": 480, "max_size": 480}),
}
_CLASSES, _CANDIDATES = 21, 300


def photographs(size: int) -> torch.Tensor:
    names = "astronaut", "coffee", "chelsea", "rocket"
    images = [skimage.transform.resize(getattr(skimage.data, x)(), (size, size)) for x in names]
    return torch.tensor(np.stack(images), dtype=torch.float32).permute(0, 3, 1, 2).contiguous()


def seeded(name: str, settings: dict, images: torch.Tensor) -> torch.nn.Module:
    """With statistics from the images, and a threshold that a few hundred boxes pass."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(
        name, weights=None, weights_backbone=None, num_classes=_CLASSES, **settings
    ).eval()
    for part in model.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.momentum, part.training = None, True
    features = model.backbone(model.transform(list(images))[0].tensors)
    logits = model.head(list(features.values()))["cls_logits"][0]
    scores = logits.softmax(-1)[:, 1:] if "ssd" in name else logits.sigmoid()
    model.score_thresh = float(scores.flatten().topk(_CANDIDATES).values[-1])
    return model.eval()


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for short, (name, size, settings) in _DETECTORS.items():
        images = photographs(size)
        np.save(FOLDER / f"{short}.npy", images.numpy())
        with torch.no_grad():
            torch.onnx.export(
                seeded(name, settings, images),
                ([images[0]],),
                FOLDER / f"{short}.onnx",
                input_names=["image"],
                opset_version=17,
                dynamo=False,
            )


if __name__ == "__main__":
    main()
