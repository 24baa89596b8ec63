"""From an ONNX graph to a plan: translate its nodes, fuse them, and give each value a buffer."""
