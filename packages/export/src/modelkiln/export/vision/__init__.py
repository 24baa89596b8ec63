"""Vision-language models: their towers, and the graphs of each layout."""
