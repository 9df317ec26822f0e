"""What the patches of files cost a script that only reads."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from bench import SUBJECTS, TFLAUNCH, Bench
from figures import Figure
from PIL import Image

IMAGES, PARTS = 100_000, 50
WAYS = {"by_keras": "`image_dataset_from_directory`", "by_pillow": "Pillow", "as_bytes": "`read_bytes` alone"}


def images(repeats: int) -> Iterator[Figure]:
    with Bench() as bench:
        folder, output, data = Path(bench.new_path()), Path(bench.new_path()), io.BytesIO()
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)).save(data, "jpeg")
        for number in range(IMAGES):
            path = folder / str(number % PARTS) / f"class-{number // PARTS % 2}" / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data.getvalue())
        command = TFLAUNCH, "up", "--workers", 2, SUBJECTS / "read_images.py"
        bench.seconds(*command, folder, output, repeats)
        # Rank 1 has more to do than the chief, since it must tell its stand-in for the log from the images.
        for way, times in json.loads(output.with_suffix(".1").read_text()).items():
            ours, theirs = map(list, zip(*times, strict=True))
            target = None if way == "as_bytes" else 1.03
            yield Figure(f"Reading 100,000 images by {WAYS[way]}", "No patches of files", "s", ours, theirs, target)
