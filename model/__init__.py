"""Model files, tokenizers and architectures."""
