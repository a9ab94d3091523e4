"""Benchmarks: Strata beside llama.cpp, and the model to run them on."""
