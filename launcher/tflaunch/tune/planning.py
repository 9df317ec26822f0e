"""A search's settings: those of `tflaunch tune` as typed, from which each of its runs gets its own."""

import secrets
from dataclasses import replace

from tflaunch.config import values
from tflaunch.config.model import Spec
from tflaunch.config.run import FORMAT, RunConfig
from tflaunch.errors import UsageError, cannot
from tflaunch.runs import recipes
from tflaunch.runs.flags import Flags
from tflaunch.runs.settings import find_spec, resolve
from tflaunch.store import runs, stored
from tflaunch.store.files import write_atomically
from tflaunch.store.paths import RunPaths
from tflaunch.wire.settings import SEARCH_SECRET_VARIABLE, Search

MAX_NAME_LENGTH = values.MAX_NAME_LENGTH - len(f".{values.MAX_WORKERS}")
_OF_GROUPS = ("raw", "input", "guard", "gradient_check", "local_batchnorm")
_VARIABLES = ("KERASTUNER_TUNER_ID", "KERASTUNER_ORACLE_IP", "KERASTUNER_ORACLE_PORT")


def request(flags: Flags) -> tuple[RunConfig, dict[str, str]]:
    """The config has all hosts, and its `workers` are the searchers."""
    # A searcher trains alone, so what the spec says of a group does not apply.
    alone = {key: Spec.model_fields[key].default for key in _OF_GROUPS}
    config, env = resolve(flags, spec=find_spec(flags.cluster).model_copy(update=alone))
    if config.scheduler:
        fix = "Run it inside an allocation, as from salloc or sbatch" if config.in_allocation else "List `hosts`"
        raise UsageError(
            f"tune submits no jobs, so it cannot use `{config.scheduler}:` in the spec. {fix}, with a spec that lacks that "
            "section. `tflaunch sweep --parallel` does submit jobs."
        )
    for key in env.keys() & _VARIABLES:
        raise UsageError(f"tflaunch sets {key} for each searcher, so it cannot be given. Remove it.")
    if config.name and len(config.name) > MAX_NAME_LENGTH:
        raise UsageError(f"--name: a search's name takes at most {MAX_NAME_LENGTH} characters.")
    if config.name and runs.named(config.name).root.exists():
        raise UsageError(
            f'a run named "{config.name}" exists. Continue it with `tflaunch restart`, or pick another name.'
        )
    training = replace(config.training, shares="even")
    config = replace(config, training=training, min_workers=None, search=Search(secrets.token_hex(8)))
    return config, {**env, SEARCH_SECRET_VARIABLE: secrets.token_hex(32)}


def kept(paths: RunPaths, workers: int | None, args: list[str] | None = None) -> tuple[RunConfig, dict[str, str]]:
    """New `args` are stored, and hold for later restarts too."""
    config = stored.load(paths.search, RunConfig, "Start a new search with `tflaunch tune`", FORMAT)
    if args is not None:
        config.args = args
        with cannot(f"write in {paths.root}"):
            write_atomically(paths.search, config.to_json())
    config = recipes.renewed(config)
    return replace(config, name=paths.root.name, workers=workers or config.workers), stored.env(paths)
