"""Finds the fastest QDQ form of a float model that keeps its accuracy on the NPU.

The steps: give the samples their roles, prepare the model, gather statistics, smooth outliers,
measure each tensor's noise, choose precisions, write them as QDQ, and judge the result.

`quantize.py` runs these, and `search.py` repeats the last three. The method is in
docs/quantization.md.
"""
