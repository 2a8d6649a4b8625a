"""Finds and drives QNN backends. Nothing else calls the extension's QNN side."""
