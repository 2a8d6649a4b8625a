"""The self-check: compares a graph's first run with the CPU provider, and repairs it."""
