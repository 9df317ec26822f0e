"""Whether the data given to Keras is cut, each worker's own, or rebuilt so that each reads only its shard."""

import os
import tempfile
from typing import Any

import tensorflow as tf

from tflaunch.worker.core.frames import arguments_of
from tflaunch.worker.core.runtime import run
from tflaunch.worker.step import pipelines

BATCHERS = ("batch", "padded_batch", "ragged_batch", "sparse_batch")
# Steps that give the same rows whether a shard is taken before or after them.
ROW_WISE = ("map", "filter", "shuffle", "prefetch", "cache", "repeat", "with_options")
STEPS = (*BATCHERS, *ROW_WISE, "flat_map", "interleave", "unbatch")


def resolve(data: Any, *, may_shard: bool) -> tuple[Any, bool]:
    """The plain data, and whether it is this worker's own."""
    mode = run.settings.training.input
    data, own = getattr(data, "_tflaunch_origin", (data, False))
    if own or mode == "own":
        return data, True
    if mode != "shard" or not may_shard or run.world == 1 or data is None:
        return data, False
    if (part := shard(data)) is None:
        run.notice(
            "--input shard needs a tf.data pipeline with one batch step, after which come only map, filter, shuffle, "
            "repeat, cache and prefetch. Other input is sliced"
        )
        return data, False
    run.notice("--input shard: batches hold other rows than in one process, so the result is only statistically equal")
    return part, True


def note_step(name: str, original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(self, *args, **kwargs)
    if result is not self:
        result._tflaunch_step = (self, name, arguments_of(original, self, args, kwargs))
    return result


def note_reader(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self._tflaunch_reader = arguments_of(original, self, args, kwargs)


def shard(data: Any) -> Any | None:
    """This worker's part. None unless the data is a dataset that ends in row-wise steps and one batching step."""
    steps: list[tuple[str, dict[str, Any]]] = []
    while hasattr(data, "_tflaunch_step"):
        data, name, arguments = data._tflaunch_step
        steps.insert(0, (name, dict(arguments)))
    batchers = [index for index, (name, _) in enumerate(steps) if name in BATCHERS]
    if len(batchers) != 1 or any(name == "unbatch" for name, _ in steps):
        return None
    size = int(steps[batchers[0]][1]["batch_size"])
    if size < run.world:
        return None
    steps[batchers[0]][1]["batch_size"] = size // run.world + (run.rank < size % run.world)
    # With fewer files than workers, a shard of the files would leave some idle, so shard their rows.
    opens = [index for index, (name, _) in enumerate(steps[: batchers[0]]) if name in ("flat_map", "interleave")]
    if opens and 0 <= data.cardinality() < run.world:
        data, steps = _rebuild(data, steps[: opens[0] + 1]), steps[opens[0] + 1 :]
    return _rebuild(_shard_source(data), steps)


def _shard_source(source: Any) -> Any:
    if arguments := getattr(source, "_tflaunch_reader", None):
        files = arguments["filenames"]
        if not isinstance(files, tf.data.Dataset):
            names = tf.nest.map_structure(lambda one: os.fspath(one) if isinstance(one, os.PathLike) else one, files)
            files = tf.data.Dataset.from_tensor_slices(tf.reshape(names, [-1]))
        if not 0 <= files.cardinality() < run.world:
            return type(source)(**{**arguments, "filenames": files.shard(run.world, run.rank)})
    if pipelines.kind(source) not in ("TensorSlice", "Range", "Zip"):
        run.notice(f"--input shard: each worker still reads all that comes before the {pipelines.kind(source)} step")
    return source.shard(run.world, run.rank)


def _rebuild(dataset: Any, steps: list[tuple[str, dict[str, Any]]]) -> Any:
    for name, arguments in steps:
        if name == "cache" and arguments.get("filename"):  # the script's file stands for all rows
            arguments = {**arguments, "filename": os.path.join(tempfile.mkdtemp(dir=run.scratch), "cache")}
        dataset = getattr(dataset, name)(**arguments)
    return dataset
