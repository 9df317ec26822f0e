from tflaunch.store.tail import CHUNK, MAX_BACKLOG, MAX_LINE, Tail  # noqa: F401  # TEMPORARY: use tflaunch.store.tail
