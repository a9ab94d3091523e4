"""OpenAI's and Anthropic's bodies and replies, without HTTP. The server and batch jobs share them."""
