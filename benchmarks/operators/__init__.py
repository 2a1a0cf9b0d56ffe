"""Every operator, alone and untuned, beside ONNX Runtime."""
