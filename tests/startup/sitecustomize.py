"""Runs first in each Python process that the tests start, because `conftest.py` puts this folder on their path.

Importing PyTorch and Lightning makes millions of objects that never become garbage. Walking them again and again, in
every fork and once more at exit, would take a third of such a process's time.
"""

import atexit
import gc
import os

gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
os.register_at_fork(after_in_child=gc.freeze)
