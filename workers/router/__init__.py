"""The router: text in, tokens to the primary, text out."""
