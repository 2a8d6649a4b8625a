"""The side of the package that ONNX Runtime calls."""
