"""Stopping a run whose workers would train different things, as when each draws its own trial of a search."""

import weakref
from typing import Any

from tflaunch.worker.core import collectives, strategy
from tflaunch.worker.core.runtime import run
from tflaunch.worker.identity.call import Subject, settings
from tflaunch.worker.identity.description import CODE, GLOBAL, Description, digest

_ADVICE = (
    "Every worker runs the whole script, so a value from the clock, the rank or a shared store, such as an Optuna "
    "study, differs between them. Give all the same value, or use --workers 1"
)

_compared: weakref.WeakSet[Any] = weakref.WeakSet()


def compare(subject: Subject, described: dict[str, Description], more: dict[str, Any]) -> None:
    """Stop the run if the workers' settings differ, those in `more` included. All workers must call."""
    if run.world == 1 or not run.settings.training.guard:
        return
    own = {part: _comparable(description, part, subject.own_data) for part, description in described.items()}
    own["arguments"].update({name: repr(value) for name, value in more.items()})
    if collectives.odd_one(collectives.share(digest(own))) is None:
        return
    built = [bool(layer.built) for layer in subject.layers()]
    answers = collectives.share([own, built.count(False)])
    # The chief alone may have built the model for a summary, and building adds layers.
    parts = [part for part in own if part != "model" or len({bool(unbuilt) for _, unbuilt in answers}) == 1]
    for part in sorted(parts, key=lambda part: part != "optimizer"):
        tables = [tables[part] for tables, _ in answers]
        keys = dict.fromkeys(key for table in tables for key in table)
        # A graph's digest names nothing, so it comes last.
        for key in sorted(keys, key=lambda key: key.endswith(".graph")):
            values = [table.get(key, "not set") for table in tables]
            if part == "callbacks" and "not set" in values:
                continue  # a callback on one worker alone decides for all
            if (odd := collectives.odd_one(values)) is not None:
                usual = next(value for value in values if value != values[odd])
                run.diverge(odd, f"its {key} is {values[odd]}, where another worker's is {usual}. {_ADVICE}")


def compare_once(name: str, trained: Any) -> None:
    """Compare the model or the optimizer of a loop that the script writes itself, at its first step."""
    if run.world > 1 and trained not in _compared:
        _compared.add(trained)
        subject = Subject("loop", {name: trained}, own_data=run.settings.training.input == "own")
        with strategy.outside_trace():
            compare(subject, settings(subject), {})


def _comparable(description: Description, part: str, own_data: bool) -> dict[str, str]:
    """What must agree. Not seeds, since all take the chief's, nor bytecode, which differs between Pythons."""
    if own_data and part == "arguments":
        return {}  # batch sizes and class weights follow each worker's data
    extras = {} if own_data or part == "callbacks" else description.extras
    return {
        key: value
        for key, value in {**description.settings, **extras}.items()
        if CODE not in key and GLOBAL not in key and "seed" not in key.lower() and key != "shapes"
    }
