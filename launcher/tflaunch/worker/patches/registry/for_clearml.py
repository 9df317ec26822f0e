"""The patches of ClearML."""

from functools import partial

from tflaunch.worker.patches.registry.patch import Patch, Table
from tflaunch.worker.patches.trackers import clearml_task

_real = partial(Patch, when=lambda: clearml_task.role() == "reports")
_stand_in = partial(Patch, how="set", why="a run has one task", when=lambda: clearml_task.role() == "pretends")

PATCHES: Table = {
    "clearml": [
        _real("clearml:Task.init", clearml_task.init, why="each attempt would begin a task of its own"),
        _real("clearml:Task._auto_generate", clearml_task.offline_id, why="offline, a task cannot be looked up"),
        _stand_in("clearml:Task.init", staticmethod(clearml_task.stand_in)),
        _stand_in("clearml:Task.current_task", staticmethod(clearml_task.current_stand_in)),
        _stand_in("clearml:OutputModel.__new__", staticmethod(lambda *args, **kwargs: clearml_task.StandIn())),
    ],
}
