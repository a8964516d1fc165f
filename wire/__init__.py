"""Protobuf to model and back, and channel options. Internal: nothing here is public API."""

__all__: list[str] = []
