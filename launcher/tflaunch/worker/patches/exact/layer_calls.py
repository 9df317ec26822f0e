"""Cutting the outermost calls of models and layers, in a step that sees the whole batch."""

from functools import partial
from typing import Any

from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from tflaunch.worker.loops import tape_loops
from tflaunch.worker.step import crossing
from tflaunch.worker.step import cut as cuts
from tflaunch.worker.step.cut import CallCut, Cut


def call(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    cut, rehearsal = cuts.innermost(), cuts.rehearsal()
    inner, trail = partial(original, self), rehearsal and rehearsal.trail
    if in_symbolic_scope():
        return inner(*args, **kwargs)
    if not cut and not rehearsal:
        return tape_loops.call(self, inner, args, kwargs)
    if not trail:
        return _share_out(cut, self, inner, args, kwargs)
    with trail.within(self):
        outputs = _share_out(cut, self, partial(trail.follow, inner), args, kwargs)
        trail.note(outputs)
    return outputs


def _share_out(cut: Cut | None, layer: Any, inner: Any, args: Any, kwargs: Any) -> Any:
    if cut and cut.outer.is_whole and not cut.plan.uncut:
        runs_whole = cut.key_of(layer) in cut.plan.whole_layers
        if isinstance(cut, CallCut):
            if runs_whole:
                return crossing.on_all_rows(cut, layer, inner, args, kwargs)
        elif not runs_whole and cut.is_in_line and crossing.is_worth_cutting(layer, (args, kwargs)):
            return crossing.on_own_rows(cut, layer, inner, args, kwargs)
    return inner(*args, **kwargs)
