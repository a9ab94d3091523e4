"""The traced program, its memory, and the batch that it runs on."""
