"""Dask on Evenhand: a cluster whose workers are tasks."""

import importlib.util

if importlib.util.find_spec("distributed") is None:
    raise ModuleNotFoundError(
        "evenhand.frameworks.dask needs Dask, which comes with Evenhand's extra `dask`: "
        "in the checkout, run pip install '.[dask]'",
        name="distributed",
    )

from evenhand.frameworks.dask.cluster import EvenhandCluster

__all__ = ["EvenhandCluster"]
