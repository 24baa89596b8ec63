"""LoRA adapters, loaded while an engine runs."""

FOLDS = "folds.json"  # in the folder of an engine that takes adapters
