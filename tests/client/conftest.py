from tests.client.rig import rig

__all__ = ["rig"]
