"""Export of any model through `torch.export` (the `torch` extra)."""
