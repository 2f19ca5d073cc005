"""Connections to a server, and the gRPC forms of what travels over them."""
