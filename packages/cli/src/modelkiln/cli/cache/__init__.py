"""Showing what the cache holds, and removing it."""
