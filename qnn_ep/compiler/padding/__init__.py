"""Turns a graph whose sizes change into one of fixed, larger sizes that computes the same.

docs/architecture.md has the method.
"""
