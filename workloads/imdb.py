"""Tell positive film reviews from negative ones by the average of their words' embeddings."""

import csv
import gzip
import io
import json
import re
import tarfile
import unicodedata
import zlib
from collections import Counter
from pathlib import Path

import common
import numpy as np

URL = "https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz"
SHA256 = "c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe"
DATA = "a CSV file with the columns text and label"
COLUMNS = {"text": "text", "review": "text", "label": "label", "sentiment": "label"}
LABELS = {"1": 1, "pos": 1, "positive": 1, "true": 1, "0": 0, "neg": 0, "negative": 0, "false": 0}
VOCABULARY_SIZE = 10_000
RESERVED = ["[PAD]", "[UNK]"]

Reviews = list[tuple[str, int]]


def read_text(path: Path) -> str:
    raw = path.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (EOFError, OSError, zlib.error):
        raise ValueError(f"{path}: the file is cut short or damaged. Copy it again.") from None
    return raw.decode(json.detect_encoding(raw), errors="replace")  # UTF-8 or UTF-16, with or without a BOM


def find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Its line number, separator and column names. A title may stand above it."""
    for number, line in enumerate(lines[:20], start=1):
        for separator in ",;\t|":
            names = [name.strip().strip('"').strip().lower() for name in line.split(separator)]
            names = [name if COLUMNS.get(name) in names else COLUMNS.get(name, name) for name in names]
            if names.count("text") == names.count("label") == 1:
                return number, separator, names
    raise ValueError(f"{path}: found no header that names text and label once each. Pass --data with {DATA}.")


def read_csv(path: Path) -> Reviews:
    lines = io.StringIO(read_text(path), newline=None).readlines()
    start, separator, names = find_header(path, lines)
    csv.field_size_limit(2**31 - 1)
    rows = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    reviews, line = [], start + 1
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells) and cells != [cell.strip().strip('"') for cell in lines[start - 1].split(separator)]:
                reviews.append(parse_row(cells, names))
            line = start + rows.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}:{line}: {error}. A quote is left open, or the file is cut short.") from None
    except ValueError as error:
        raise ValueError(f"{path}:{line}: {error}") from None
    return reviews


def parse_row(cells: list[str], names: list[str]) -> tuple[str, int]:
    if any(cells[len(names) :]):
        raise ValueError(f"found {len(cells)} columns, not {len(names)}. Put the text in double quotes.")
    row = dict(zip(names, cells, strict=False))
    text, label = row.get("text"), row.get("label", "")
    if (number := LABELS.get(re.sub(r"[.,]0+$", "", label.lower()))) is None:
        raise ValueError(f"the label must be 0 or 1, or negative or positive, not {label[:40]!r}")
    if not text:
        raise ValueError("the text is empty")
    return text, number


def unpack_public_set(target: Path) -> None:
    splits: dict[str, Reviews] = {"train": [], "test": []}
    with tarfile.open(common.download(URL, SHA256, DATA)) as archive:
        for member in archive:
            if match := re.fullmatch(r"aclImdb/(train|test)/(pos|neg)/.*\.txt", member.name):
                splits[match[1]].append((archive.extractfile(member).read().decode(), LABELS[match[2]]))
    target.write_text(json.dumps([splits["train"], splits["test"]]))


def load_data(path: Path | None, seed: int) -> tuple[Reviews, Reviews]:
    """The training and test reviews. The public set has its own split."""
    if not path:
        train, test = json.loads(common.cached("aclImdb_v1.json", unpack_public_set).read_text())
        return train, test
    reviews = read_csv(path)
    if len(reviews) < 5 or len({label for _, label in reviews}) < 2:
        raise ValueError(f"{path}: needs 5 reviews or more, some positive and some negative, and has {len(reviews)}")
    reviews = [reviews[index] for index in np.random.default_rng(seed).permutation(len(reviews))]
    return reviews[len(reviews) // 5 :], reviews[: len(reviews) // 5]


def words(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", text)
    return re.findall(r"\w+(?:'\w+)?", text.lower().replace("<br />", " ").replace("’", "'"))


def build_vocabulary(reviews: Reviews) -> list[str]:
    counts = Counter(word for text, _ in reviews for word in words(text))
    return RESERVED + [word for word, _ in counts.most_common(VOCABULARY_SIZE - len(RESERVED))]


def main() -> None:
    with common.reporting_bad_input():
        args = common.training_options(__doc__, data=DATA, epochs=15, batch_size=32).parse_args()
        train, test = load_data(args.data, args.seed)
        output = common.output_folder()

    import keras
    import tensorflow as tf

    vocabulary = build_vocabulary(train)
    numbers = {word: number for number, word in enumerate(vocabulary)}
    unknown = numbers["[UNK]"]

    def dataset(reviews: Reviews) -> tf.data.Dataset:
        # A review without words would be all padding, which has no average.
        rows = [[numbers.get(word, unknown) for word in words(text)] or [unknown] for text, _ in reviews]
        texts = tf.RaggedTensor.from_row_lengths(np.concatenate(rows, dtype="int32"), list(map(len, rows)))
        labels = np.array([[label] for _, label in reviews], "float32")
        # The map turns each ragged row into a plain tensor, as padded_batch wants.
        return tf.data.Dataset.from_tensor_slices((texts, labels)).map(lambda text, label: (text, label))

    keras.utils.set_random_seed(args.seed)
    train_set = dataset(train).shuffle(len(train)).padded_batch(args.batch_size).prefetch(tf.data.AUTOTUNE)
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(len(vocabulary), 32, mask_zero=True),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(1),
        ]
    )
    model.compile(
        optimizer=keras.optimizers.Adam(3e-4, clipnorm=1.0),
        loss=keras.losses.BinaryCrossentropy(from_logits=True),
        metrics=[keras.metrics.BinaryAccuracy("accuracy", threshold=0.0)],  # a logit of 0 is a chance of one half
    )
    model.fit(train_set, epochs=args.epochs, shuffle=False, verbose=2)

    scores = model.evaluate(dataset(test).padded_batch(args.batch_size), verbose=0, return_dict=True)
    model.save(output / "imdb.keras")
    (output / "vocabulary.txt").write_text("\n".join(vocabulary) + "\n", encoding="utf-8")
    print(f"test_accuracy={scores['accuracy']:.4f}")


if __name__ == "__main__":
    main()
