"""The patches of tf-keras."""

from functools import partial

from tflaunch.worker.checkpoint import blueprints
from tflaunch.worker.loops import legacy
from tflaunch.worker.patches.registry.patch import Patch, Table

_scoped = partial(Patch, replacement=legacy.in_scope, why="it shares out only what is made in the strategy's scope")

PATCHES: Table = {
    "tf_keras": [
        _scoped("tf_keras:layers.Layer.__init__"),
        _scoped("tf_keras:optimizers.Optimizer.__init__"),
        _scoped("tf_keras:optimizers.legacy.Optimizer.__init__"),
        _scoped("tf_keras:Model.__new__"),
        Patch("tf_keras:Model.fit", legacy.fit, why="it is checkpointed and resumed"),
        Patch("tf_keras:Model.save,save_weights", legacy.save, why="all must run it, and one file must be left"),
        Patch(
            "tf_keras.src.saving.saving_lib:_save_state",
            blueprints.note_visit,
            why="`export` must know where a layer is in the file",
        ),
    ],
}
