"""The choices that a release has stored answer the questions that today's passes ask."""

import json

import numpy as np
import onnx.parser
import pytest

from tvm_droplet.graph.choices import Decision, SiteKey
from tvm_droplet.runtime.host import architecture
from tvm_droplet.targets.target import resolve_target
from tvm_droplet.tuner.reading import read_workload
from tvm_droplet.workdir.models import FILE_NAME, read_models, write_models

pytestmark = pytest.mark.skipif(architecture() != "x86_64", reason="they were made for x86-64")


def parsed(text, **weights):
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]> small ' + text)
    for name, (dtype, *shape) in weights.items():
        values = np.random.default_rng(0).integers(-2, 3, shape).astype(dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def floats():
    return parsed(
        """(float[1, 16, h, w] x) => (float[] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1)  b = Conv<group = 16>(a, w2)  y = Conv(b, w3)
        }""",
        w1=("float32", 16, 16, 3, 3),
        w2=("float32", 16, 1, 3, 3),
        w3=("float32", 8, 16, 1, 1),
    )


def integers():
    """Winograd's weights are larger, and the table makes room for them."""
    return parsed(
        """(uint8[1, 32, h, w] x, int64[1] i) => (int32[] y, int8[] z) {
            y = ConvInteger<pads = [1, 1, 1, 1]>(x, w)  z = Gather(table, i)
        }""",
        w=("int8", 32, 32, 3, 3),
        table=("int8", 1024, 1024),
    )


#: A model, its shapes, and the sites that format 1 had for it, as that release wrote them.
CASES = {
    "floats": (
        floats,
        {"x": "1x16x16x12"},
        "algorithm of 1x16x12x16 by 3x3x16x16 to 1x16x12x16",
        "fusion of depthwise 1x14x10x16 and conv2d 1x14x10x8",
    ),
    "floats with ranges": (
        floats,
        {"x": "1x16x8..32x24"},
        "algorithm of 1xn0x24x16 by 3x3x16x16 to 1xn0x24x16",
        "fusion of depthwise 1x(n0+-2)x22x16 and conv2d 1x(n0+-2)x22x8",
    ),
    "bytes": (
        integers,
        {"x": "1x32x12x12"},
        "algorithm of bytes by 3x3x32x32 to 1x12x12x32",
    ),
    "bytes with ranges": (
        integers,
        {"x": "1x32x12..16x12"},
        "algorithm of bytes by 3x3x32x32 to 1xn0x12x32",
    ),
}


def sites_asked(make, shapes):
    return read_workload(make(), resolve_target("llvm -mcpu=x86-64", 2), shapes=shapes).model.sites


def read_format_1(folder, chosen, tried):
    content = {"format_version": 1, "models": {"small": {"chosen": chosen, "tried": tried}}}
    (folder / FILE_NAME).write_text(json.dumps(content))
    return read_models(folder)


@pytest.mark.parametrize("case", CASES)
def test_each_phrase_becomes_the_key_that_is_asked_for_today(case, tmp_path):
    make, shapes, *phrases = CASES[case]
    models = read_format_1(tmp_path, dict.fromkeys(phrases, "b"), {x: ["a"] for x in phrases})
    asked = sites_asked(make, shapes)
    keys = models["small"].chosen.keys()
    assert len(keys) == len(phrases) and keys <= asked.keys()
    assert models["small"].chosen == dict.fromkeys(keys, "b")
    assert models["small"].tried == {key: ["a"] for key in keys}
    write_models(tmp_path, models)
    assert read_models(tmp_path) == models


def test_choices_that_are_no_longer_asked_for_are_kept(tmp_path):
    phrases = [
        "layout of 1x16x12x16",
        "threads of multiply on 64x128, scalar, 64x128",
        "schedule of 7edfa43a742fcd4f beside c6c4d09a",
    ]
    models = read_format_1(tmp_path, dict.fromkeys(phrases, "b"), {})
    write_models(tmp_path, models)
    assert len(read_models(tmp_path)["small"].chosen) == 3


def test_the_x_in_max_separates_no_sizes(tmp_path):
    models = read_format_1(tmp_path, {"layout of 1xmax(n0,1)xn1x16": "b"}, {})
    assert list(models["small"].chosen) == [SiteKey(Decision.LAYOUT, ((1, "max(n0,1)", "n1", 16),))]


def test_phrases_that_share_a_key_keep_only_a_choice_that_they_share(tmp_path):
    """The sites of each pair differ by name alone, and `tanh` was better off as it was."""
    relu, tanh, exp, log = (
        f"threads of {name} on {n}, {n}"
        for name, n in [("relu", 8), ("tanh", 8), ("exp", 9), ("log", 9)]
    )
    tried = {phrase: ["parallel", "serial"] for phrase in (relu, tanh, exp, log)}
    record = read_format_1(tmp_path, dict.fromkeys([relu, exp, log], "serial"), tried)["small"]
    shared = SiteKey.of(Decision.THREADS, [9], [9])
    assert record.chosen == {shared: "serial"}
    assert record.tried == {shared: ["parallel", "serial"]}, "the other is to be timed again"
