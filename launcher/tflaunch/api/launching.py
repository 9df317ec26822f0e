"""Starting a run from Python."""

from __future__ import annotations

import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tflaunch.api import jupyter, keywords
from tflaunch.api.run import Run
from tflaunch.config.run import RunConfig
from tflaunch.errors import UsageError
from tflaunch.runs import settings, starting
from tflaunch.wire import targets

if TYPE_CHECKING:
    from typing_extensions import Unpack

Target = str | os.PathLike[str] | ModuleType | Callable[..., Any]


def launch(
    target: Target,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    workers: int | None = None,
    **options: Unpack[keywords.Options],
) -> Run:
    """Start a script, a notebook, a module or a function on the workers, and return at once.

        run = tflaunch.launch(train, args=(x, y), workers=2)
        model = run.result()

    A function is called with `args` and `kwargs`. Any other target gets `args` as its command line. The other keywords
    are the options of `tflaunch up`. What is wrong with any of them raises a `UsageError`, and starts nothing.
    """
    if "TFLAUNCH_RUN_DIR" in os.environ and "TFLAUNCH_RANK" in os.environ:
        fix = 'Put the call under `if __name__ == "__main__":`, and start that script with `python`.'
        raise UsageError(f"this is a worker of a run, so `launch` would start another from each. {fix}")
    args = keywords.sequence(args)
    if kwargs and not callable(target):
        raise UsageError("kwargs: only a function takes them. Give a script's options in `args`.")
    flags = keywords.flags(_named(target), [] if callable(target) else list(map(str, args)), workers, options)
    spec, call = settings.find_spec(flags.cluster), None
    if not (flags.python or spec.local_python) and importlib.util.find_spec("tensorflow"):
        flags.python = sys.executable  # the active environment may be Jupyter's own, and not the kernel's
    if callable(target):
        from tflaunch.runs import calls

        call = calls.pack(target, args, dict(kwargs or {}), with_seeds=settings.given_seed(flags, spec) is None)
    return start(*settings.resolve(flags, spec=spec), call)


def start(config: RunConfig, env: dict[str, str], call: bytes | None = None) -> Run:
    if any(host.is_local and host.gpus != [] for host in config.hosts) and not config.scheduler and _holds_a_gpu():
        fix = "Set TF_FORCE_GPU_ALLOW_GROWTH=true before you import it, or train only through `launch`"
        warnings.warn(f"TensorFlow in this process holds the GPU memory that the workers need. {fix}.", stacklevel=3)
    run = Run(starting.start(config, env, call=call).root.name)
    jupyter.show(run.paths)
    return run


def _holds_a_gpu() -> bool:
    """TensorFlow takes nearly all of each GPU's memory at its first op, unless it is told to grow."""
    module = sys.modules.get("tensorflow.python.eager.context")
    if not (context := module and module.context_safe()) or not context._initialized:
        return False
    grows = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true"
    return not grows and any(not context.get_memory_growth(gpu) for gpu in context.get_visible_devices("GPU"))


def _named(target: object) -> str:
    if callable(target):
        return targets.of_function(target)
    if isinstance(target, ModuleType):
        if not target.__spec__ or target is sys.modules["__main__"]:
            raise UsageError(f"cannot launch the module {target.__name__}. Give one of its functions, or a file.")
        return targets.of_module(target.__spec__.name)
    if not isinstance(target, str | os.PathLike):
        raise UsageError(f"cannot launch a {type(target).__name__}. Give a script, a notebook, a module or a function.")
    text = os.fspath(target)
    is_dotted = isinstance(target, str) and all(map(str.isidentifier, text.split(".")))
    if is_dotted and not text.endswith((".py", ".ipynb")) and not os.path.isfile(text):
        return targets.of_module(text)
    return os.path.expanduser(text)
