"""An OpenAI-compatible server around one engine (the `serve` extra)."""
