import os
import subprocess

from evenhand.agent import supervisor


def test_scanning_finds_children_where_the_kernel_lists_none():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert child.pid in supervisor._scanned_children({os.getpid()})
        assert supervisor._scanned_children({child.pid}) == set()
