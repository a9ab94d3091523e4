"""Weight formats, their tiling, and the NumPy reference."""
