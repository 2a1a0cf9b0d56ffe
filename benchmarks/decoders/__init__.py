"""Language and speech models with a state, against onnxruntime-genai and ONNX Runtime."""
