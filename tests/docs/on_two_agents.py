"""Runs a shell script beside a cluster. It is a program, so that all of it can be put in a network namespace."""

import os
import subprocess
import sys

from evenhand.local import LocalCluster

if __name__ == "__main__":
    script, first_port = sys.argv[1], int(sys.argv[2])
    resources = [f"cpus:2;mem:4Gi;gpus:0;ports:[{port}-{port + 4}]" for port in (first_port, first_port + 5)]
    with LocalCluster(resources=resources, attributes={"rack": "a"}, jobs=True) as cluster:
        environment = os.environ | {"EVENHAND_CONFIG": str(cluster.config_path)}
        status = subprocess.call(["sh", "-ec", script], env=environment)
    sys.exit(status)
