"""Patterns of ONNX nodes that are built as one, a file for each family."""
