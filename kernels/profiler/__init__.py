"""Timestamps that the workers record for the timeline."""
