"""Lowers ONNX nodes to QNN graphs. `pipeline.py` lists the stages."""
