"""The planner: it decides where each expert runs."""
