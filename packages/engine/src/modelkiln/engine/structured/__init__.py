"""Answers that follow a grammar: JSON to a schema, and calls of tools."""
