"""The function by which stock TVM calls a model: it hands the call to our own runtime."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

import tvm
from tvm import relax, te, tirx
from tvm.target import Target

from ..loops.code import index
from ..runtime.dimensions import evaluate
from ..runtime.metadata import Signature
from ..runtime.tensors import TensorSpec
from ..shapes.sizes import IN_TIR
from ..targets.target import pass_context
from .object_cache import cached, pass_config

_EXPORTED = "shape_func_of_input"  # exports.map hides a kernel of any other name


def write_door(
    main: relax.Function, signature: Signature, target: Target, folder: Path
) -> list[Path]:
    """Write its object files into a scratch folder, and return them."""
    mod, config = _door(main, signature), pass_config()

    def compiled() -> bytes:
        content = io.BytesIO()

        def pack(_: str, objects: list[str]) -> None:
            with zipfile.ZipFile(content, "w") as archive:
                for path in objects:
                    archive.write(path, Path(path).name)

        with pass_context(target):
            door = relax.build(mod, target).mod
        door.export_library(str(folder / "door.so"), fcompile=pack, workspace_dir=str(folder))
        return content.getvalue()

    # The checks of a decoder's hundred tensors take LLVM seconds.
    if config is None:
        packed = compiled()
    else:
        packed = cached([tvm.ir.save_json(mod), str(target), config], compiled)
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        return [Path(archive.extract(name, folder)) for name in archive.namelist()]


def _door(main: relax.Function, signature: Signature) -> tvm.IRModule:
    specs, count = [*signature.inputs, *signature.outputs], len(signature.inputs)
    own, outer = (
        {x.name: tvm.ir.Var(f"size{i}", "int64") for i, x in enumerate(signature.dimensions)}
        for _ in range(2)
    )

    def shape(spec: TensorSpec, sizes: dict[str, tvm.ir.Var]) -> list[tvm.ir.Expr]:
        return [index(evaluate(size, sizes, IN_TIR)) for size in spec.shape]

    kinds = [relax.TensorType(shape(spec, outer), spec.dtype) for spec in specs]
    inputs = [relax.Var(x.name, kind) for x, kind in zip(main.params, kinds, strict=False)]
    outputs = kinds[count:]
    tensors = [tirx.decl_buffer(shape(x, own), x.dtype, f"tensor{i}") for i, x in enumerate(specs)]
    held = {str(x.holds): tensor for x, tensor in zip(specs, tensors, strict=True) if x.holds}
    sizes = [
        held[name][(0,) * len(held[name].shape)].astype("int64") if name in held else size
        for name, size in own.items()
    ]
    arguments = *sizes, *(tensor.data for tensor in tensors)
    status = tirx.call_extern("int32", "run_for_tvm", 0, *arguments)
    failure = tirx.Evaluate(tirx.tvm_throw_last_error())
    builder = relax.BlockBuilder()
    kernel = builder.add_func(
        tirx.PrimFunc(
            [*tensors[:count], *(own[name] for name in held), *tensors[count:]],
            tirx.IfThenElse(status != 0, failure, None),
        ),
        "run",
    )
    with builder.function("main", inputs, pure=not held):
        for spec, value in zip(specs, inputs, strict=False):
            if spec.holds:  # the machine has to know the outputs' shapes before the call
                size = builder.emit_te(_as_size, value, primfunc_name_hint=_EXPORTED)
                shape_of_size = builder.emit(relax.op.tensor_to_shape(size))
                builder.match_cast(shape_of_size, relax.ShapeType([outer[str(spec.holds)]]))
        given = [*inputs, *(outer[name] for name in held)]
        results = builder.emit(relax.call_tir(kernel, given, outputs))
        flat = (results[i] if outputs[1:] else results for i in range(len(outputs)))
        builder.emit_func_output(_nested(main.ret_ty, flat))
    return builder.get()


def _as_size(truth: te.Tensor) -> te.Tensor:
    return te.compute((1,), lambda _: truth[(0,) * truth.ndim].astype("int64"))


def _nested(kind: tvm.ir.Type, values: Iterator[relax.Expr]) -> relax.Expr:
    is_tuple = isinstance(kind, relax.TupleType)
    return (
        relax.Tuple([_nested(item, values) for item in kind.fields]) if is_tuple else next(values)
    )
