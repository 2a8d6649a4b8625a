"""QNN's vocabulary as plain data: tensors, ops, graphs, targets and status codes."""
