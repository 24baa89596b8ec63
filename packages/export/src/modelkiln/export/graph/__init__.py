"""Writing ONNX graphs, from single nodes up to a whole decoder."""
