"""Small decoders, in the forms that exporters write."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, CONTEXT = 100, 48
PAST, NEW = "past_sequence_length", "sequence_length"


class Builder:
    """Each operator is a method, which takes names or arrays and returns its output's name."""

    def __init__(self, dtype="float32", prefix=""):
        self.nodes, self.constants, self.dtype, self.prefix = [], [], dtype, prefix
        self.rng = np.random.default_rng(0)

    def __getattr__(self, operator):
        def add(*inputs, out=None, n=1, **attributes):
            stem = f"{self.prefix}{operator}{len(self.nodes)}"
            outputs = out or [f"{stem}_{i}" for i in range(n)]
            names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
            return outputs[0] if len(outputs) == 1 else outputs

        return add

    def constant(self, value):
        name = f"{self.prefix}constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def weights(self, *shape):
        return (self.rng.standard_normal(shape) / np.sqrt(shape[0])).astype(self.dtype)

    def graph(self, inputs, outputs):
        def values(shapes):
            for name, shape in shapes.items():
                shape, dtype = shape if isinstance(shape, tuple) else (shape, self.dtype)
                element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
                yield helper.make_tensor_value_info(name, element, shape)

        ends = list(values(inputs)), list(values(dict.fromkeys(outputs)))
        return helper.make_graph(self.nodes, "decoder", *ends, self.constants)

    def model(self, inputs, outputs):
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(self.graph(inputs, outputs), opset_imports=opsets, ir_version=10)


def genai_decoder(bits=0, dtype="float32", layers=1, level=4, **attention):
    """As onnxruntime-genai's builder writes it. With `bits`, the vocabulary is tied."""
    g, width, heads, shared, size = Builder(dtype), 64, 4, 2, 16
    contrib = {"domain": "com.microsoft"}

    def quantised(depth, columns):
        levels = g.rng.integers(256, size=(columns, depth // 32, 4 * bits), dtype="uint8")
        scales = g.rng.uniform(1, 3, (columns, depth // 32)) / 2**bits / np.sqrt(depth)
        return levels, scales.astype(dtype)

    def product(x, depth, columns, stored=None):
        if not bits:
            return g.MatMul(x, g.weights(depth, columns))
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": 32, "accuracy_level": level}
        return g.MatMulNBits(x, *(stored or quantised(depth, columns)), **sizes, **contrib)

    table = quantised(width, VOCABULARY) if bits else None
    if table:
        flat = table[0].reshape(VOCABULARY, -1)
        x = g.GatherBlockQuantized(flat, "input_ids", table[1], bits=bits, block_size=32, **contrib)
    else:
        x = g.Gather(g.weights(VOCABULARY, width), "input_ids")
    last = g.Cast(g.Sub(g.ReduceSum("attention_mask", [1], keepdims=0), [1]), to=TensorProto.INT32)
    total = g.Cast(g.Gather(g.Shape("attention_mask"), 1), to=TensorProto.INT32)
    angles = np.outer(np.arange(CONTEXT), 0.5 ** np.arange(size // 2))
    tables = [g.constant(f(angles).astype(dtype)) for f in (np.cos, np.sin)]
    inputs = {
        "input_ids": (["batch", NEW], "int64"),
        "attention_mask": (["batch", "total"], "int64"),
    }
    outputs = ["logits"]
    for layer in range(layers):
        pasts = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        presents = [name.replace("past_key_values", "present") for name in pasts]
        inputs |= {name: ["batch", shared, PAST, "kv_cache_dim"] for name in pasts}
        outputs += presents
        normal = g.SimplifiedLayerNormalization(x, np.ones(width, dtype))
        packed = product(normal, width, (heads + 2 * shared) * size)
        settings = {"num_heads": heads, "kv_num_heads": shared, "do_rotary": 1, **attention}
        out = [f"mixed{layer}", *presents]
        g.GroupQueryAttention(
            packed, "", "", *pasts, last, total, *tables, out=out, **settings, **contrib
        )
        x = g.Add(x, product(out[0], width, width))
    g.Identity(product(x, width, VOCABULARY, table), out=["logits"])
    return g.model(inputs, outputs)


def _attend(g, q, k, v, bias=None):
    scores = g.MatMul(q, g.Mul(g.Transpose(k, perm=[0, 1, 3, 2]), np.float32(0.25)))
    weights = g.Softmax(scores if bias is None else g.Add(scores, bias))
    return g.Reshape(g.Transpose(g.MatMul(weights, v), perm=[0, 2, 1, 3]), [0, 0, -1])


def _by_head(g, x, weights, out=None):
    rows = g.Reshape(g.MatMul(x, weights), [0, 0, -1, 16])
    return g.Transpose(rows, perm=[0, 2, 1, 3], out=out and [out])


def _causal(g, past, is_causal=True):
    """The new positions, and whether each may see each key."""
    total = g.Add(past, g.Gather(g.Shape("input_ids"), 1))
    places = g.Range(past, total, 1)
    ends = places if is_causal else g.Add(g.Mul(places, 0), total)
    return places, g.LessOrEqual(g.Range(0, total, 1), g.Unsqueeze(ends, [1]))


def _bias(g, is_seen):
    return g.Where(is_seen, np.float32(0), np.float32(-1e9))


def optimum_decoder(is_causal=True):
    """As Optimum writes it: in plain operators, with two heads for each one of the cache."""
    g, width = Builder(), 64
    x = g.Gather(g.weights(VOCABULARY, width), "input_ids")
    x = g.Add(x, g.Gather(g.weights(CONTEXT, width), "position_ids"))
    _, is_seen = _causal(g, g.Gather(g.Shape("past_key_values.0.key"), 2), is_causal)
    is_seen = g.And(is_seen, g.Unsqueeze(g.Cast("attention_mask", to=TensorProto.BOOL), [1, 2]))
    repeated = []
    for part in "key", "value":
        new = _by_head(g, x, g.weights(width, 32))
        cache = g.Concat(f"past_key_values.0.{part}", new, axis=-2, out=[f"present.0.{part}"])
        shape = g.Concat(g.Shape(cache, end=1), [4], g.Shape(cache, start=2), axis=0)
        repeated.append(g.Reshape(g.Expand(g.Unsqueeze(cache, [2]), [1, 1, 2, 1, 1]), shape))
    mixed = _attend(g, _by_head(g, x, g.weights(width, width)), *repeated, _bias(g, is_seen))
    g.MatMul(g.Add(x, mixed), g.weights(width, VOCABULARY), out=["logits"])
    inputs = {name: (["batch", NEW], "int64") for name in ("input_ids", "position_ids")}
    inputs["attention_mask"] = (["batch", f"{PAST} + 1"], "int64")
    inputs |= {f"past_key_values.0.{part}": ["batch", 2, PAST, 16] for part in ("key", "value")}
    return g.model(inputs, ["logits", "present.0.key", "present.0.value"])


def speech_decoder(form):
    """Whisper's in small, as Optimum's files have it: "first", "with past" or "merged"."""
    outer, width = Builder(), 32
    table, places = (outer.constant(outer.weights(n, width)) for n in (VOCABULARY, CONTEXT))
    weights = [outer.constant(outer.weights(width, n)) for n in [width] * 6 + [VOCABULARY]]
    names = [f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]

    def write(g, has_past):
        pasts, presents = (
            [f"{stem}.{name}" for name in names]
            for stem in ("past_key_values", g.prefix + "present")
        )
        steps, is_seen = _causal(g, g.Gather(g.Shape(pasts[0]), 2) if has_past else g.constant(0))
        x = g.Add(g.Gather(table, "input_ids"), g.Gather(places, steps))
        for at in range(2):
            if has_past:
                g.Concat(pasts[at], _by_head(g, x, weights[at]), axis=2, out=[presents[at]])
                g.Identity(np.zeros((0, 2, 1, 16), "float32"), out=[presents[2 + at]])
            else:
                _by_head(g, x, weights[at], presents[at])
                _by_head(g, "encoder_hidden_states", weights[2 + at], presents[2 + at])
        x = g.Add(x, _attend(g, _by_head(g, x, weights[4]), *presents[:2], _bias(g, is_seen)))
        x = g.Add(x, _attend(g, _by_head(g, x, weights[5]), *(pasts if has_past else presents)[2:]))
        return [g.MatMul(x, weights[6], out=[g.prefix + "logits"]), *presents]

    length = "encoder_sequence_length"
    inputs = {"input_ids": (["batch", NEW], "int64")}
    if form != "with past":
        inputs["encoder_hidden_states"] = ["batch", length, width]
    if form == "first":
        return outer.model(inputs, write(outer, False))
    inputs |= {
        f"past_key_values.{x}": ["batch", 2, PAST if "dec" in x else length, 16] for x in names
    }
    if form == "with past":
        return outer.model(inputs, write(outer, True)[:3])
    sides = {}
    for side, has_past in ("then_branch", True), ("else_branch", False):
        g = Builder(prefix=side)
        sides[side] = g.graph({}, write(g, has_past))
    outputs = outer.If(
        "use_cache_branch", out=["logits", *(f"present.{x}" for x in names)], **sides
    )
    return outer.model(inputs | {"use_cache_branch": ([1], "bool")}, outputs)


def whole_logits(model, tokens, **feeds):
    """By ONNX Runtime, in one call without a past."""
    session, tokens = onnxruntime.InferenceSession(model.SerializeToString()), np.asarray(tokens)
    known = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), **feeds}
    known.setdefault("position_ids", np.maximum(known["attention_mask"].cumsum(1) - 1, 0))
    known["use_cache_branch"] = np.array([False])
    for value in session.get_inputs():
        if value.name.startswith("past"):
            dtype = "float16" if "16" in value.type else "float32"
            known[value.name] = np.zeros((len(tokens), 2, 0, 16), dtype)
    return session.run(["logits"], {x.name: known[x.name] for x in session.get_inputs()})[0]
