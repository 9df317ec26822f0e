"""Turning `setup: auto` into a `Recipe`, from what this machine has and what the project asks for."""

import json
import subprocess
from collections.abc import Collection
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from tflaunch.config.recipe import Recipe
from tflaunch.config.run import RunConfig
from tflaunch.errors import UsageError, cannot
from tflaunch.runs import requirements
from tflaunch.wire import targets

OLDEST_MINOR = 10
NEWER_MINORS = 4  # how far past this machine's Python a host's is looked for
NOTEBOOKS_NEED = ["ipython>=8.12", "nbformat>=5.7"]
_ASK = "import json, sys; print(); print(json.dumps([sys.version_info[1], sys.path[1:]]))"
_TENSORFLOWS = ("tensorflow", *requirements.OTHER_TENSORFLOWS, "tensorflow-rocm")


def make(config: RunConfig, python: str, own_python: Collection[str]) -> Recipe:
    """`python` is the local workers' interpreter."""
    with cannot(f"run {python}"):
        done = subprocess.run([python, "-c", _ASK], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"`setup: auto` cannot ask {python} for its packages: {done.stderr.strip()[-300:]}")
    minor, path = json.loads(done.stdout.splitlines()[-1])
    # The first on the path is the one that is imported.
    have = {str(canonicalize_name(one.name)): one for one in reversed([*distributions(path=path)]) if one.name}
    tensorflow, keras = next((have[name] for name in _TENSORFLOWS if name in have), None), have.get("keras")
    if not tensorflow or not keras:
        raise UsageError(
            f"`setup: auto` gives the hosts the versions that {python} has, and that has no released "
            f"{'Keras' if tensorflow else 'TensorFlow'}. Install it, name another interpreter with --python, or write "
            "the hosts' commands under `setup`."
        )
    allowed = SpecifierSet(",".join(one.metadata.get_all("Requires-Python", [""])[0] for one in (tensorflow, keras)))
    others = [*range(minor + 1, minor + 1 + NEWER_MINORS), *range(minor - 1, OLDEST_MINOR - 1, -1)]
    extras = NOTEBOOKS_NEED + ["matplotlib"] * ("matplotlib" in have)
    recipe = Recipe(
        tensorflow=Version(tensorflow.version).public,
        keras=Version(keras.version).public,
        pythons=[f"3.{minor}", *(f"3.{other}" for other in others if f"3.{other}.99" in allowed)],
        own_python=sorted(own_python),
        extras=extras if targets.kind(config.script) == "notebook" else [],
    )
    return replace(recipe, requirements=requirements.read(Path(config.project), recipe, lambda name: name in have))


def renewed(config: RunConfig) -> RunConfig:
    """For `restart`: the versions stay as they were, and the requirements are read again, as the script is."""
    if not (recipe := Recipe.decode(config.remote.setup)):
        return config
    found = requirements.read(Path(config.project), recipe, lambda _: recipe.requirements.itself)
    return replace(config, remote=replace(config.remote, setup=replace(recipe, requirements=found).encode()))


def describe(config: RunConfig) -> list[str]:
    """The line that `--dry-run` prints, if there is one."""
    if not (recipe := Recipe.decode(config.remote.setup)):
        return []
    more = "".join(f", {name}" for name in (*recipe.requirements.sources, *recipe.extras))
    return [f"Each host runs the script in an environment with {recipe.pins}{more}, and CUDA if it has a GPU."]
