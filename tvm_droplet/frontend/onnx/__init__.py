"""ONNX files. Only this package imports onnx and ONNX Runtime, and only on demand."""
