"""The batches of a `fit` or an `evaluate`, between Keras's epoch iterator and the step."""

from __future__ import annotations

import functools
import sys
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import tensorflow as tf
import wrapt

from tflaunch.worker.core import device
from tflaunch.worker.core.clock import clock
from tflaunch.worker.core.runtime import run
from tflaunch.worker.core.upstream import overwrite
from tflaunch.worker.step import decoding, pipelines
from tflaunch.worker.step.batch import Batch, RawBatch
from tflaunch.worker.step.shares import Shares

_END = object()


class Source:
    """Stands in for the dataset of one epoch iterator."""

    def __init__(self, iterator: Any, *, own: bool) -> None:
        self.iterator, self.own = iterator, own and run.world > 1
        adapter, self.dataset = type(iterator.data_adapter).__name__, iterator._distributed_dataset
        self.is_arrays = adapter == "ArrayDataAdapter"
        self.is_python = not self.is_arrays and adapter != "TFDatasetAdapter"
        if self.is_arrays:
            self.traits = pipelines.Traits(forgetful=True)
            self.dataset = _untuned(self.dataset)  # there is nothing to tune, and see `_dispose`
        elif self.is_python:
            pooled = getattr(iterator.data_adapter, "enqueuer", None) is not None
            self.traits = pipelines.Traits(varies=True, races=pooled, runs_python=pooled)
            # Keras prefetches in a free-running thread. A generator that shares NumPy's generator with a callback or
            # with the validation data would then draw differently on each worker. `Feed` overlaps in lockstep.
            if pipelines.kind(self.dataset) == "Prefetch":
                self.dataset = self.dataset._input_dataset
        else:
            self.traits = pipelines.examine(self.dataset)
        self.decoding = None if self.is_arrays or self.is_python or self.own else decoding.of(self.dataset)
        self.shares: Shares | None = None  # by which the last batch was cut, if it was
        self.length: int | None = None if self.own else iterator.data_adapter.num_batches
        self.seconds_waited = 0.0
        self.read_through = False
        overwrite(iterator, _get_iterator=lambda: self)
        if self.own:  # an epoch lasts until the longest part ends
            overwrite(iterator, data_adapter=_Unsized(iterator.data_adapter), _num_batches=None)

    def begin_pass(self) -> None:
        if self.own:
            overwrite(self.iterator, _num_batches=None)  # shards may differ in length from epoch to epoch

    def end_pass(self, iterator: Any) -> None:
        """Give an iterator an empty dataset, which frees all that it held. Merely dropping it would hold the GIL."""
        with tf.device("CPU:0"):
            tf.raw_ops.MakeIterator(dataset=self._nothing._variant_tensor, iterator=iterator._iterator_resource)

    @functools.cached_property
    def _nothing(self) -> Any:
        return _untuned(self.read.take(0))

    def expect(self, shares: Shares | None) -> None:
        """Say how the next batches will be cut."""
        self.shares = shares
        if self.decoding:
            self.decoding.want(shares.span if shares else decoding.EVERY_ROW)

    @property
    def read(self) -> Any:
        """The dataset that is really read."""
        return self.decoding.dataset if self.decoding else self.dataset

    def __iter__(self) -> Feed:
        return Feed(self)


def _untuned(dataset: Any) -> Any:
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


class _Unsized(wrapt.ObjectProxy):
    num_batches = None  # of a data adapter


@functools.cache
def _helper() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "tflaunch-input")


class Feed:
    """One pass. It reads a batch ahead, so that workers whose data differ in length find out before one of them waits."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.taken = 0
        # Making an iterator moves a shuffle's seed on, as in one process. Arrays have no such state.
        self._iterator: Any = None if source.is_arrays else iter(source.read)
        self._ahead: deque[Any] = deque()
        self._reading: Future[None] | None = None
        self._spare: Batch | None = None

    def __iter__(self) -> Feed:
        return self

    def __next__(self) -> Any:
        batch = self.take()
        self.settle()
        return batch.structure.unflatten(batch.leaves)

    def _read(self, wanted: int) -> None:
        if self._iterator is None and not self._ahead:
            self._iterator = iter(self.source.read)
        while len(self._ahead) < wanted and not (self._ahead and not isinstance(self._ahead[-1], Batch)):
            try:
                element = next(self._iterator)
                self._ahead.append(
                    RawBatch(self.source.decoding, element) if self.source.decoding else Batch.of(element)
                )
            except StopIteration:
                self._ahead.append(_END)
                self._dispose()
            except Exception as error:  # raised in its turn, as it would be in one process
                self._ahead.append(error)

    def _dispose(self) -> None:
        """End the iterator in a thread. That can wait for its autotuner to wake, up to as long as the pass took."""
        spent, self._iterator = self._iterator, None
        if self._ahead and not self.source.is_arrays and not sys.is_finalizing():
            with suppress(RuntimeError):
                threading.Thread(target=self.source.end_pass, args=[spent], name="tflaunch-input-end").start()

    def __del__(self) -> None:
        # What Python or a cache does when an unfinished pass is dropped must come before the next pass.
        if getattr(self, "_iterator", None) and not (self.source.traits.varies or self.source.traits.caches):
            self._dispose()

    def peek(self) -> Batch | None:
        self._read(2)
        return self._ahead[0] if isinstance(self._ahead[0], Batch) else None

    def take(self) -> Batch:
        began, batch = clock.now(), self.peek()
        self.source.seconds_waited += clock.now() - began
        if isinstance(self._ahead[0], Exception):
            if self.source.decoding and isinstance(self._ahead[0], tf.errors.OpError):
                decoding.give_up()
            raise self._ahead[0]
        if batch:
            self._ahead.popleft()
            batch.is_last = self._ahead[0] is _END
            self.source.read_through |= batch.is_last
        if self.source.own:
            batch = self._with_counts(batch)
        if not batch:
            self.source.length = None if self.source.own else self.taken
            raise StopIteration
        self.taken += 1
        return batch

    def _with_counts(self, batch: Batch | None) -> Batch | None:
        rows = batch.rows if batch else 0
        if batch and rows:
            self._spare = batch
        else:  # this worker has run out, and joins the step at weight 0
            batch = self.filler()
        return batch if batch.count_all(rows) else None

    def filler(self) -> Batch:
        return (self._spare or Batch.of(tf.nest.map_structure(_zeros, self.source.dataset.element_spec))).part(0, 1)

    def read_during_step(self) -> None:
        if self.source.is_python or device.gpu():
            self._reading = _helper().submit(self._get_ahead)

    def _get_ahead(self) -> None:
        if self._ahead and isinstance(self._ahead[0], Batch):
            with suppress(tf.errors.OpError):  # raised again in its turn
                self._ahead[0].on_device(self.source.shares)
        if self.source.is_python:
            self._read(2)

    def settle(self) -> None:
        if self._reading:
            began, reading, self._reading = clock.now(), self._reading, None
            reading.result()
            self.source.seconds_waited += clock.now() - began

    def skip(self, *, whole_pass: bool) -> Batch | None:
        """Pass over one batch. Within a pass that is skipped whole, most need not be read."""
        source, traits = self.source, self.source.traits
        if whole_pass and traits.forgetful and source.length is not None and (source.read_through or not traits.caches):
            if self.taken >= source.length:
                raise StopIteration
            if self.taken == 0 and traits.shuffles:
                self._read(1)
            self.taken += 1
            return None
        if source.decoding and not source.decoding.is_cached:
            source.decoding.want(decoding.ONE_ROW)
        batch = self.take()
        if source.is_python:
            self._read(2)
        return batch


def _zeros(spec: Any) -> Any:
    if not isinstance(spec, tf.TensorSpec):
        run.refuse(f"rank {run.rank} has no data at all. Give it some, or use fewer workers")
    return tf.zeros([1 if size is None else size for size in spec.shape], spec.dtype)
