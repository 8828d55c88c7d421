"""Lets a forked child use threads, in vqcore's kernels and in the torch ops around them."""

import ctypes
import os

_OMP_PAUSE_SOFT = 1


def release_threads_before_forks() -> None:
    """A child of GNU OpenMP would wait for ever on its parent's threads, which it does not have.

    Both processes start new ones when they next need them.
    """
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause:
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))
