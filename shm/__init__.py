"""Memory that processes share. It knows bytes, not formats."""
