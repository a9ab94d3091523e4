"""The CUDA back end. Only GPU workers import it, since it imports CuPy."""
