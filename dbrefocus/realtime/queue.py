"""A bounded, thread-safe queue that drops an item instead of blocking the producer."""

import threading
from collections import deque

DROP_POLICIES = "oldest", "newest"


class DroppingQueue[Item]:
    """A first-in, first-out queue of at most `capacity` items.

    When it is full, `drop_policy` "oldest" discards the first item, and "newest" discards the one
    being put. `dropped_count` counts the discarded items.
    """

    def __init__(self, capacity: int, drop_policy: str) -> None:
        self.dropped_count = 0
        self._items: deque[Item] = deque(maxlen=capacity)
        self._drop_policy = drop_policy
        self._condition = threading.Condition()
        self._is_closed = False

    def put(self, item: Item) -> None:
        """Append `item` without blocking. If the queue is full, apply the drop policy."""
        with self._condition:
            is_full = len(self._items) == self._items.maxlen
            if is_full:
                self.dropped_count += 1
            if not is_full or self._drop_policy == "oldest":
                self._items.append(item)
            self._condition.notify()

    def get(self, timeout_s: float | None = None) -> Item | None:
        """Return the oldest item; None after `timeout_s`, or once the queue is closed and empty."""
        with self._condition:
            self._condition.wait_for(lambda: self._items or self._is_closed, timeout_s)
            return self._items.popleft() if self._items else None

    def close(self) -> None:
        """Stop `get` from blocking. It still returns the remaining items."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
