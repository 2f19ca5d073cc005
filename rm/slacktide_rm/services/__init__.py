"""These are the gRPC services. They turn messages into events and back, and decide nothing."""
