"""Writes the results of a job: JSON Lines as rows finish, and a table at the end."""
