"""The patches of KerasTuner, which only `tflaunch tune` makes."""

from tflaunch.worker.patches.registry.patch import Patch, Table
from tflaunch.worker.search import of_keras_tuner

_TUNER = "keras_tuner.src.engine.base_tuner:BaseTuner"
_SPREAD = "keras_tuner.src.distribute"

PATCHES: Table = {
    "keras_tuner": [
        Patch(f"{_TUNER}.__init__", of_keras_tuner.init, why="`overwrite` would delete the trials that have been made"),
        Patch(f"{_TUNER}._get_tuner_fname", of_keras_tuner.state_file, why="`python` would not find the search again"),
        Patch(f"{_TUNER}.save", of_keras_tuner.save, why="each searcher would leave a file of its own"),
        Patch(f"{_TUNER}.search", of_keras_tuner.search, why="each searcher would run the code after it"),
        Patch("keras_tuner.src.utils:save_json", of_keras_tuner.save_json, why="a kill would leave half a file"),
        Patch(f"{_SPREAD}.utils:has_chief_oracle", of_keras_tuner.has_chief, why="a later search has no searchers"),
        Patch(
            f"{_SPREAD}.oracle_client:OracleClient.__init__", of_keras_tuner.connect, why="a proxy would get its calls"
        ),
        Patch(
            f"{_SPREAD}.oracle_chief:start_server", of_keras_tuner.serve, why="it waits for ever for a lost searcher"
        ),
    ]
}
