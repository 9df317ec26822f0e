# ruff: noqa: F401
# TEMPORARY: use tflaunch.runs.starting and tflaunch.store.supervision
from tflaunch.runs.starting import start
from tflaunch.store.supervision import LOCK_TIME, begin_journal, supervisor_lock
