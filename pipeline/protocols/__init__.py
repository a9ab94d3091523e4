"""The HTTP APIs, without the sockets: bodies become Requests, and Results become replies or events.

routes.py lists them. Each API has one module that reads its bodies, and one that writes its replies.
"""
