"""The ops: their arguments, and the functions that trace them."""
