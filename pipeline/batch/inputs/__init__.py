"""Reads the records of a job from each kind of file."""
