"""Reading a tf.data pipeline, to learn what can be relied on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_UPDATES = {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "RngReadAndSkip", "RandomDatasetV2"}
_VARIES = ("Random", "TruncatedNormal", "Multinomial", "SampleDistortedBoundingBox", "Timestamp")
# Stages whose only memory between passes is a shuffle's seed, which moves on when the first element is read.
_FORGETFUL = {
    "TensorSlice", "SparseTensorSlice", "Range", "TFRecordV2", "TFRecord", "TextLineV2", "TextLine", "Map",
    "ParallelMap", "Batch", "ParallelBatch", "PaddedBatch", "Unbatch", "Shuffle", "Prefetch", "Options", "Cache", "Zip",
    "Take", "Skip", "Shard", "FlatMap", "Interleave", "ParallelInterleave", "AssertCardinality", "Tensor",
}  # fmt: skip


@dataclass(frozen=True)
class Traits:
    varies: bool = False  # values depend on random draws or on Python
    races: bool = False  # and on the timing of threads, so they differ between workers and between attempts
    runs_python: bool = False  # in threads of its own
    forgetful: bool = False  # a pass can be skipped by reading its first element
    shuffles: bool = False
    caches: bool = False


def stages(dataset: Any) -> Iterator[Any]:
    pending, seen = [dataset], set()
    while pending:
        stage = pending.pop()
        if id(stage) not in seen:
            seen.add(id(stage))
            yield stage
            pending += stage._inputs()


def graphs(stage: Any) -> list[Any]:
    return [wrapper.function.graph for wrapper in stage._functions()]


def kind(stage: Any) -> str:
    return type(stage).__name__.lstrip("_").replace("Dataset", "")


def _op_types(stage: Any) -> set[str]:
    found = set()
    for graph in graphs(stage):
        found |= {op.type for op in graph.get_operations()}
        if graph._functions:
            found |= {node.op for function in graph.as_graph_def().library.function for node in function.node_def}
    return found


def examine(dataset: Any) -> Traits:
    varies = races = remembers = runs_python = False
    kinds = set()
    for stage in stages(dataset):
        ops = _op_types(stage)
        kinds.add(kind(stage))
        stateful = bool(ops & (_PYTHON | _UPDATES)) or any(op.startswith(_VARIES) for op in ops)
        varies = varies or stateful or "ReadVariableOp" in ops
        races = races or (stateful and any("Parallel" in name or "MapAndBatch" in name for name in (kind(stage), *ops)))
        runs_python = runs_python or bool(ops & _PYTHON)
        remembers |= bool(ops & (_PYTHON | _UPDATES)) or any("Shuffle" in op and "Dataset" in op for op in ops)
    forgetful = kinds <= _FORGETFUL and not remembers
    return Traits(varies, races, runs_python, forgetful, "Shuffle" in kinds, "Cache" in kinds)
