"""Runs a test's function in two processes that form a gloo group."""

import inspect
import runpy
import subprocess
import sys


def run_two_ranks(function, argument, folder):
    """Calls `function(rank, argument)` in each."""
    command = [sys.executable, __file__, inspect.getfile(function), function.__name__, argument, folder / "store"]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    from torch import distributed

    file, name, argument, store, rank = sys.argv[1:]
    distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    runpy.run_path(file)[name](int(rank), argument)
    distributed.destroy_process_group()
