"""Reads Hugging Face checkpoints: their configs and their tensors."""
