"""The domain of the nodes that fusions make up. No model contains them."""

FUSED = "qnn_ep"
