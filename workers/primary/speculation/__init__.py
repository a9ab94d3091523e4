"""Speculative decoding: drafters, and how many drafts to try."""
