"""Keeps netlink's large, short-lived buffers from fragmenting the heap."""

import ctypes

from sentry_agent.model import limits

_M_MMAP_THRESHOLD = -3
_MAPPED_FROM_BYTES = 128 * limits.KIB  # above the buffer that a cut reads its answer into


def map_large_blocks() -> None:
    """Left alone, glibc raises this threshold, and the holes that such buffers leave then add up with each drill."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES)
