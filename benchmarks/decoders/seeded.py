"""A Llama of seeded weights in 4 bits, in the form that onnxruntime-genai's builder gives one."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# Those of Llama 3.2 1B, whose vocabulary is tied.
_LAYERS, _WIDTH, _INNER, _VOCABULARY, _CONTEXT = 16, 2048, 8192, 128_256, 8192
_HEADS, _SHARED_HEADS, _HEAD, _BLOCK = 32, 8, 64, 32
_CONTRIB = "com.microsoft"


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._rng = np.random.default_rng(0)

    def constant(self, value: object) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, operator: str, *inputs: str, out: list[str] | None = None, **settings) -> str:
        outputs = out or [f"v{len(self.nodes)}"]
        self.nodes.append(helper.make_node(operator, inputs, outputs, **settings))
        return outputs[0]

    def weights(self, depth: int, columns: int) -> tuple[str, str]:
        """Products keep the size of their inputs. Scales have either sign, as real ones do."""
        levels = self._rng.integers(
            256, size=(columns, depth // _BLOCK, _BLOCK // 2), dtype="uint8"
        )
        shape = levels.shape[:2]
        scales = self._rng.uniform(0.1, 0.3, shape) * self._rng.choice([-1, 1], shape) / depth**0.5
        return self.constant(levels), self.constant(scales.astype("float32"))

    def product(
        self, x: str, depth: int, columns: int, weights: tuple[str, str] | None = None
    ) -> str:
        sizes = {"K": depth, "N": columns, "bits": 4, "block_size": _BLOCK, "accuracy_level": 4}
        return self.node(
            "MatMulNBits", x, *(weights or self.weights(depth, columns)), domain=_CONTRIB, **sizes
        )

    def normalised(self, x: str) -> str:
        return self.node(
            "SimplifiedLayerNormalization", x, self.constant(np.ones(_WIDTH, "float32"))
        )


def _layer(g: _Graph, x: str, number: int, shared: list[str]) -> str:
    packed = g.product(g.normalised(x), _WIDTH, (_HEADS + 2 * _SHARED_HEADS) * _HEAD)
    pasts, presents = (
        [f"{stem}.{number}.{x}" for x in ("key", "value")]
        for stem in ("past_key_values", "present")
    )
    mixed = g.node(
        *("GroupQueryAttention", packed, "", "", *pasts, *shared),
        out=[f"mixed{number}", *presents],
        domain=_CONTRIB,
        num_heads=_HEADS,
        kv_num_heads=_SHARED_HEADS,
        do_rotary=1,
    )
    x = g.node("Add", x, g.product(mixed, _WIDTH, _WIDTH))
    normal = g.normalised(x)
    gate, up = (g.product(normal, _WIDTH, _INNER) for _ in range(2))
    inner = g.node("Mul", g.node("Mul", gate, g.node("Sigmoid", gate)), up)
    return g.node("Add", x, g.product(inner, _INNER, _WIDTH))


def write_llama(folder: Path) -> None:
    g = _Graph()
    table, one = g.weights(_WIDTH, _VOCABULARY), g.constant([1])
    flat = g.node("Reshape", table[0], g.constant([_VOCABULARY, -1]))
    x = g.node(
        "GatherBlockQuantized", flat, "input_ids", table[1], domain=_CONTRIB, block_size=_BLOCK
    )
    last = g.node("Sub", g.node("ReduceSum", "attention_mask", one, keepdims=0), one)
    total = g.node("Gather", g.node("Shape", "attention_mask"), g.constant(1))
    angles = np.outer(np.arange(_CONTEXT), 5e5 ** (-np.arange(0, _HEAD, 2) / _HEAD))
    shared = [g.node("Cast", length, to=TensorProto.INT32) for length in (last, total)]
    shared += [g.constant(f(angles).astype("float32")) for f in (np.cos, np.sin)]
    for number in range(_LAYERS):
        x = _layer(g, x, number, shared)
    g.node("Identity", g.product(g.normalised(x), _WIDTH, _VOCABULARY, table), out=["logits"])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
    graph = helper.make_graph(g.nodes, "llama", *_interface(), g.constants)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "genai_config.json").write_text(json.dumps(_settings()))
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")


def _interface() -> tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]]:
    value, floats = helper.make_tensor_value_info, TensorProto.FLOAT
    inputs = [value("input_ids", TensorProto.INT64, ["batch", "sequence"])]
    inputs.append(value("attention_mask", TensorProto.INT64, ["batch", "total"]))
    outputs = [value("logits", floats, ["batch", "sequence", _VOCABULARY])]
    for name in (f"{number}.{x}" for number in range(_LAYERS) for x in ("key", "value")):
        inputs.append(
            value(f"past_key_values.{name}", floats, ["batch", _SHARED_HEADS, "past", _HEAD])
        )
        outputs.append(value(f"present.{name}", floats, ["batch", _SHARED_HEADS, "total", _HEAD]))
    return inputs, outputs


def _settings() -> dict:
    decoder = {"filename": "model.onnx", "head_size": _HEAD, "hidden_size": _WIDTH}
    decoder |= {"num_attention_heads": _HEADS, "num_key_value_heads": _SHARED_HEADS}
    decoder |= {"num_hidden_layers": _LAYERS}
    model = {"type": "llama", "vocab_size": _VOCABULARY, "context_length": _CONTEXT}
    model |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, "decoder": decoder}
    return {"model": model, "search": {"max_length": _CONTEXT, "past_present_share_buffer": True}}
