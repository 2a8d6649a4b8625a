"""Decides which nodes run on the NPU, and compiles them."""
