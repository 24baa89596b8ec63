"""Speculative decoding: drafters guess a tree of tokens, and one step checks it."""
