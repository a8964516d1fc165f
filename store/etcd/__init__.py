"""The shared back end: a prefix in etcd. Only `url` may be imported without the etcd extra."""
