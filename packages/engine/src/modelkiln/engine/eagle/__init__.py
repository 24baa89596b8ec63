"""EAGLE-3: building a draft into its base's engine, and tapping the base for it."""
