"""A whole cluster on this machine, for `evenhand up`, the demo and framework authors' tests."""

from evenhand.local.cluster import LocalCluster

__all__ = ["LocalCluster"]
