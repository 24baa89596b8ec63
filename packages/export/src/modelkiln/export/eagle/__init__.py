"""EAGLE-3 draft heads: exporting their checkpoints, and training one."""
