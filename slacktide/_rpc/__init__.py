"""This package holds connections to a server, and the gRPC forms of what they carry."""
