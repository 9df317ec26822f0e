"""Starting, planning and cleaning runs: what the commands call."""
