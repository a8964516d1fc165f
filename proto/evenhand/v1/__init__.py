"""Generated gRPC stubs for the `evenhand.v1` API. Edit the .proto files, then run `make stubs`."""
