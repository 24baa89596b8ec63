"""Converting a graph to float16, but for the nodes where that would overflow or lose too much."""
