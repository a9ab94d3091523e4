"""Experts outside the primary device: the planner, the exchange and helper GPUs."""
