import os
import subprocess

from evenhand.agent.supervisor import tree


def test_scanning_finds_children_where_the_kernel_lists_none():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert child.pid in tree._scanned_children({os.getpid()})
        assert tree._scanned_children({child.pid}) == set()
