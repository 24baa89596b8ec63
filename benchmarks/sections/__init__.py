"""The measurements. Each takes a Run and a model, and yields the blocks of its results."""
