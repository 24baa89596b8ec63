"""Comparing a bundle or an engine with its source, layer by layer."""
