"""The gRPC services. They turn messages into events and back, and decide nothing."""
