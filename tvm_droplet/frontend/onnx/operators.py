"""Classes of ONNX operators. Each lists its members: nothing is read from how a name is spelt."""

#: Each of their results is one of their values, or is decided by comparing those.
MOVING = {
    *("Concat", "Constant", "ConstantOfShape", "DepthToSpace", "Dropout", "Expand", "Flatten"),
    *("Gather", "GatherElements", "GatherND", "Identity", "If", "Pad", "Range", "Reshape"),
    *("Shape", "Size", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Trilu"),
    *("Unsqueeze", "Where", "Abs", "Neg", "Clip", "Relu", "Max", "Min", "And", "Not", "Or", "Xor"),
}
#: IEEE 754 defines every bit of their results.
ARITHMETIC = {"Add", "Div", "Mul", "Reciprocal", "Sqrt", "Sub"}
#: They turn the last bit of a value into a whole step.
COMPARING = {"Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"}
ROUNDING = {"Ceil", "Floor", "Round"}
RANKING = {"ArgMax", "ArgMin", "Hardmax", "Mod", "Sign", "TopK"}
#: What they make of a NaN is defined. A maximum may drop it, and resampling multiplies it by zero.
KEEPING_NAN = {
    *(MOVING | ARITHMETIC | COMPARING | ROUNDING),
    *("AveragePool", "BatchNormalization", "Conv", "Gemm", "GlobalAveragePool", "MatMul", "Mean"),
    *("GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization"),
    *("ReduceMean", "ReduceSum", "Sum", "Cos", "Erf", "Exp", "Gelu", "LeakyRelu", "Log", "Sin"),
    *("Sigmoid", "Tanh"),
}
#: Most of a model's time goes to these.
LAYERS = {
    *("Conv", "ConvTranspose", "DeformConv", "Einsum", "Gemm", "MatMul", "GRU", "LSTM", "RNN"),
    *("ConvInteger", "MatMulInteger", "MatMulNBits", "QGemm", "QLinearConv", "QLinearMatMul"),
    *("Attention", "GroupQueryAttention", "MultiHeadAttention", "FusedMatMul"),
}
#: Their results differ from call to call, so they are never folded into constants.
RANDOM = {
    *("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform"),
    "RandomUniformLike",
}
#: They take quantised tensors and give one. Their only floats are scales.
REQUANTISING = {
    *("QGemm", "QLinearAdd", "QLinearAveragePool", "QLinearConcat", "QLinearConv"),
    *("QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearMatMul", "QLinearMul"),
    *("QLinearSigmoid", "QLinearSoftmax", "QLinearWhere"),
}
#: They round values to whole steps. DequantizeLinear does not: weights alone round nothing.
QUANTISING = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "QuantizeLinear", *REQUANTISING}
#: Their second and third outputs are statistics, which stay in float32 for a float16 input.
WITH_STATISTICS = {
    *("EmbedLayerNormalization", "LayerNormalization", "SimplifiedLayerNormalization"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
}
#: They compute float16 in float32, and round once, as ONNX Runtime does.
WIDENED = {
    # Sums of many float16 values stall.
    *("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "MatMulNBits", "DFT", "STFT", "Resize"),
    *("Attention", "MultiHeadAttention", "GRU", "LSTM", "RNN"),
    *("AveragePool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "LogSoftmax", "Softmax"),
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LpNormalization"),
    *("LRN", "MeanVarianceNormalization", "RMSNormalization", *WITH_STATISTICS),
    # These take several steps, and would round after each.
    *("Atanh", "BiasGelu", "Elu", "FastGelu", "Gelu", "Log", "Mish", "Selu", "Shrink", "Softplus"),
    "Softsign",
}
