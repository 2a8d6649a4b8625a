"""Compiling a model ahead of time, into files that run without Python."""
