"""Generated gRPC stubs. `proto/` in the source tree documents them."""
