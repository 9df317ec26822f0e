"""The files that `tflaunch init` gives out."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from tflaunch.errors import cannot


def copy_examples(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it was written."""
    package = Path(__file__).parents[1]
    root = package / "_examples" if (package / "_examples/cluster.yaml").exists() else package.parents[1]
    for source in [root / "cluster.yaml", *sorted((root / "workloads").rglob("*"))]:
        if source.is_file() and "__pycache__" not in source.parts:
            target = folder / source.relative_to(root)
            if is_new := not target.exists():
                with cannot(f"write {target}"):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, target)
            yield target, is_new
