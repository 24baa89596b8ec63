"""The onnxruntime back end, for decoders that do not lower."""
