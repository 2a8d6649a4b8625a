"""Compiled models: reading, writing and rating their EPContext nodes."""
