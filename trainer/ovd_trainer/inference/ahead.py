"""Working ahead of a consumer in threads, by a bounded number of items."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")
THREADS = 8


def ahead(function: Callable[[T], U], items: Iterable[T], depth: int) -> Iterator[U]:
    """`map`, with at most `depth` results under way or waiting. With none, it is `map` itself."""
    if not depth:
        yield from map(function, items)
        return
    waiting: deque[Future[U]] = deque()
    pool = ThreadPoolExecutor(min(depth, THREADS))
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
