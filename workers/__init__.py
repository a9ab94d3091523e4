"""One module per process, and the messages between them."""
