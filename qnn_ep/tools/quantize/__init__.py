"""Finds the fastest QDQ form of a float model that keeps its accuracy on the NPU.

    samples > prepare > statistics > smoothing > sensitivity > choice > qdq > judge

`quantize.py` runs these, and `search.py` repeats the last three. The method is in
docs/quantization.md.
"""
