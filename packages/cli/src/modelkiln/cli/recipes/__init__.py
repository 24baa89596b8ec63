"""`modelkiln make`: every stage from a checkpoint to a bundle for the web, from one TOML file."""
