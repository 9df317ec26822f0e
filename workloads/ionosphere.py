"""Classify radar returns from the ionosphere as good or bad with a small dense network."""

import argparse
import csv
import importlib.util
import json
import math
import os
import sys
from pathlib import Path

import numpy as np

FEATURES = 34
LABELS = {"g": 1.0, "good": 1.0, "b": 0.0, "bad": 0.0}
PAPER_TRAINING_ROWS = 200
TEST_SHARE = 0.33


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter, exit_on_error=False
    )
    data = Path(__file__).parent / "data" / "ionosphere.csv"
    parser.add_argument("--data", type=Path, default=data, help="CSV file of 34 numbers and g or b in each row")
    parser.add_argument("--epochs", type=int, default=100, help="passes over the training rows")
    parser.add_argument("--batch-size", type=int, default=32, help="rows in each step")
    parser.add_argument("--learning-rate", type=float, default=1e-3, help="Adam's learning rate")
    parser.add_argument("--seed", type=int, default=0, help="seeds the split, the weights and the shuffling")
    parser.add_argument(
        "--split", choices=["random", "paper"], default="random", help="test on 33%%, or on all after row 200"
    )
    args = parser.parse_args()
    for name in ("epochs", "batch_size", "learning_rate"):
        if not 0 < getattr(args, name) < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} must be a number above 0")
    if not 0 <= args.seed < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}")
    return args


def number(cell: str) -> float | None:
    try:
        value = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return value if abs(value) <= float(np.finfo("float32").max) else None


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """The line number and the cells of each row that is neither blank nor a comment."""
    raw = path.read_bytes()
    text = raw.decode(json.detect_encoding(raw), errors="replace")  # UTF-8 or UTF-16, with or without a BOM
    if "\0" in text:
        raise ValueError(f"{path}: this is not a text file. Save it as CSV.")
    lines = text.splitlines()
    # Decimal commas can outnumber the true separator, so the comma is the last choice.
    delimiter = next((d for d in ";\t|" if any(line.count(d) >= FEATURES for line in lines)), ",")
    rows = []
    for line_number, line in enumerate(lines, start=1):
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        except csv.Error as error:
            raise ValueError(f"{path}:{line_number}: {error}. Save the file as CSV.") from None
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith("# "):
            rows.append((line_number, cells))
    return rows


def is_heading(cells: list[str]) -> bool:
    """A title or a header. A damaged row of data is neither, so it is reported rather than skipped."""
    if cells[-1].lower() in LABELS:
        return False
    numbers = [value for value in map(number, cells) if value is not None]
    numbered_columns = len(numbers) >= FEATURES and bool(np.all(np.diff(numbers) == 1))
    return numbered_columns or 2 * len(numbers) <= len(cells)


def load_data(path: Path) -> tuple[np.ndarray, np.ndarray]:
    features: list[list[float | None]] = []
    labels = []
    for line, cells in read_rows(path):
        if not features and is_heading(cells):
            continue
        if len(cells) != FEATURES + 1:
            raise ValueError(f"{path}:{line}: found {len(cells)} columns, not {FEATURES + 1} (features, then label)")
        values = [number(cell) for cell in cells[:-1]]
        if None in values:
            column = values.index(None)
            raise ValueError(f"{path}:{line}: column {column + 1} must be a number, not {cells[column][:40]!r}")
        if cells[-1].lower() not in LABELS:
            raise ValueError(f"{path}:{line}: the label must be g or b, not {cells[-1][:40]!r}")
        features.append(values)
        labels.append([LABELS[cells[-1].lower()]])
    if not features:
        raise ValueError(f"{path}: no rows of {FEATURES} numbers and a label, separated by commas, semicolons or tabs")
    return np.array(features, "float32"), np.array(labels, "float32")


def split_rows(count: int, split: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The indexes of the training rows and of the test rows."""
    if split == "paper":
        order, cut = np.arange(count), PAPER_TRAINING_ROWS
    else:
        order, cut = np.random.default_rng(seed).permutation(count), count - math.ceil(count * TEST_SHARE)
    if not 0 < cut < count:
        raise ValueError(f"--split {split} needs more than {max(cut, 1)} rows, and the data has {count}")
    return order[:cut], order[cut:]


def main() -> None:
    try:
        args = parse_args()
        x, y = load_data(args.data)
        train, test = split_rows(len(x), args.split, args.seed)
        output = Path(os.environ.get("TF_FOLDER") or os.environ.get("TFLAUNCH_RUN_DIR") or "output")
        output.mkdir(parents=True, exist_ok=True)
    except (argparse.ArgumentError, OSError, ValueError) as error:
        message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else error
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2)

    # Imported late, so that bad input is reported without the seconds that TensorFlow takes to load.
    import keras

    keras.utils.set_random_seed(args.seed)
    model = keras.Sequential(
        [
            keras.Input((FEATURES,)),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(1, activation="sigmoid"),
        ]
    )
    model.compile(optimizer=keras.optimizers.Adam(args.learning_rate), loss="binary_crossentropy", metrics=["accuracy"])

    callbacks = []
    if importlib.util.find_spec("tensorboard"):
        callbacks.append(keras.callbacks.TensorBoard(str(output / "tensorboard"), histogram_freq=1))
    model.fit(x[train], y[train], batch_size=args.batch_size, epochs=args.epochs, callbacks=callbacks, verbose=2)

    scores = model.evaluate(x[test], y[test], batch_size=args.batch_size, verbose=0, return_dict=True)
    model.save(output / "ionosphere.keras")
    print(f"test_accuracy={scores['accuracy']:.4f}")


if __name__ == "__main__":
    main()
