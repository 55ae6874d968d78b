"""Keep the allocator from handing a loop's temporary arrays back to the system every time round."""

from functools import cache

import numpy as np

_BYTES = 30 << 20


@cache
def keep_freed_memory() -> None:
    """glibc keeps up to twice the largest block that was ever freed, so free one that is large.

    Otherwise each batch faults its pages in anew, which can take longer than drawing it. The block
    is never touched, and other allocators take no notice.
    """
    np.empty(_BYTES, np.uint8)
