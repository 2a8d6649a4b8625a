"""The run path: the fused node, its table of runners, and how they are built."""
