"""This package holds the generated gRPC stubs. `proto/` in the source tree documents them."""
