"""The lowest layer: shared memory, and the errors and small helpers that every other package uses."""
