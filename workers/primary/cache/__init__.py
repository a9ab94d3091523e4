"""KV pages, recurrent snapshots and the prefix cache."""
