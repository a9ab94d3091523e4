"""Turns a config into worker specs for this machine."""
