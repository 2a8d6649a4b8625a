"""Rewrites of the ONNX graph before it is built, and of the QNN graph afterwards."""
