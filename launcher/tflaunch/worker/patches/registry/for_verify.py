"""The patches that only the trials of `verify` get, by package. They lie beneath all others."""

from functools import partial

from tflaunch.worker.core.runtime import run
from tflaunch.worker.patches import harmless
from tflaunch.worker.patches.registry.patch import Patch

_STRATEGY = "tensorflow:distribute.MultiWorkerMirroredStrategy"
_FILES = "tensorflow.python.lib.io._pywrap_file_io"  # all of `tf.io.gfile` ends here
_SAVING, _H5 = "keras.src.saving.saving_lib", "keras.src.legacy.saving.legacy_h5_format"

for_verify = partial(Patch, why="`verify` must leave the user's files as they are", when=lambda: run.is_verifying)

PATCHES: dict[str, list[Patch]] = {
    "python": [
        for_verify("os:remove,unlink,rmdir,truncate", partial(harmless.destroy, 1)),
        for_verify("os:rename,replace", partial(harmless.destroy, 2)),
        for_verify("os:mkdir,makedirs", harmless.make_folder),
        for_verify("shutil:rmtree", partial(harmless.destroy, 1)),
        for_verify("shutil:move", partial(harmless.destroy, 2)),
        # Before Python 3.11, pathlib keeps its own references to the functions of `os`.
        for_verify("pathlib:Path.unlink,rmdir", partial(harmless.destroy, 1)),
        for_verify("pathlib:Path.rename,replace", partial(harmless.destroy, 2)),
        for_verify("pathlib:Path.mkdir", harmless.make_folder),
    ],
    "tensorflow": [
        for_verify(f"{_FILES}:DeleteFile,DeleteRecursively", partial(harmless.destroy, 1)),
        for_verify(f"{_FILES}:RenameFile", partial(harmless.destroy, 2)),
        for_verify(
            f"{_STRATEGY}.run",
            lambda *_, **__: run.refuse("verify compares Keras 3's own training, not a strategy.run loop or tf-keras"),
            why="`verify` cannot record these steps",
        ),
    ],
    "keras": [
        for_verify("keras:callbacks.CSVLogger.__init__", harmless.log_nowhere),
        for_verify("keras:callbacks.BackupAndRestore.__init__", harmless.back_up_aside),
        for_verify(f"{_SAVING}:load_model", partial(harmless.load, 0)),
        for_verify(f"{_H5}:load_model_from_hdf5", partial(harmless.load, 0)),
        for_verify(f"{_SAVING}:load_weights_only", partial(harmless.load, 1)),
    ],
}
