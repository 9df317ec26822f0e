"""The patches of W&B."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import wrapt

from tflaunch.worker.core.runtime import per_run
from tflaunch.worker.patches.registry.patch import Patch, Table
from tflaunch.worker.patches.trackers import wandb_runs as runs
from tflaunch.worker.patches.trackers import wandb_stand_in as stand_in
from tflaunch.worker.patches.trackers.adapter import in_worker, pretends, records

_INIT = "wandb.sdk.wandb_init:_WandbInit"
_DISABLED = "wandb.sdk.lib.noop_run:NoopRun"


def _real(target: str, replacement: Any, why: str) -> Patch:
    return Patch(target, in_worker(replacement), why=why, when=records)


_stand_in = partial(Patch, how="set", why="only the chief has a run", when=pretends)

# Its module loads TensorFlow, so this is applied only once the script has imported that.
OF_KERAS = _stand_in(
    "wandb.integration.keras.callbacks.model_checkpoint:WandbModelCheckpoint._log_ckpt_as_artifact",
    stand_in.add_nothing,
)


@per_run
def _await_keras() -> None:
    wrapt.register_post_import_hook(lambda _: OF_KERAS.apply(ExitStack()), OF_KERAS.target.partition(":")[0])


def _disable(*args: Any) -> None:
    _await_keras()
    stand_in.disable(*args)


PATCHES: Table = {
    "wandb": [
        _real(f"{_INIT}.set_run_id", runs.choose_id, "each attempt would begin a run of its own"),
        _real(f"{_INIT}.set_sync_dir_suffix", runs.choose_folder, "each attempt would have a folder of its own"),
        _real(f"{_INIT}.init", runs.begin, "the new file must hold the earlier records"),
        _real("wandb:Run._set_run_obj", runs.take_answer, "all workers must read the same config"),
        _real(
            "wandb.sdk.interface.interface_shared:InterfaceShared._publish_partial_history",
            runs.report,
            "a later attempt logs the same rows again",
        ),
        _real("wandb:Run._finish", runs.finish, "a run that has ended keeps its exit code"),
        _stand_in(f"{_INIT}.maybe_login", _disable, how="wrap"),
        _stand_in(f"{_INIT}.make_disabled_run", stand_in.begin, how="wrap"),
        _stand_in(f"{_DISABLED}.dir", property(stand_in.folder)),
        _stand_in(f"{_DISABLED}.__exit__", stand_in.leave),
        _stand_in("wandb:login", stand_in.login),
        _stand_in("wandb:sweep,agent", stand_in.refuse_sweep),
        _stand_in("wandb:Artifact.add_file,add_dir,add_reference,add", stand_in.add_nothing),
        _stand_in("wandb:Artifact.wait", stand_in.wait),
    ],
}
