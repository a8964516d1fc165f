"""What `evenhand demo` runs. Internal: nothing here is public API."""

__all__: list[str] = []
