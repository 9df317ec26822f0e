"""Classify flowers by transfer learning from TFRecord shards, and write a Kaggle submission."""

import argparse
import csv
import math
import sys
import tarfile
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import common
import make_shards
import numpy as np
from make_shards import SIZE

URL = "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz"
SHA256 = "4c54ace7911aaffe13a365c34f650e71dd5bf1be0a58b464e5a7183e3e595d9c"
DATA = "a folder with train/, val/ and test/ of .tfrec shards, as make_shards.py writes it"
RISING_EPOCHS = 5


def parse_args() -> argparse.Namespace:
    parser = common.training_options(__doc__, data=DATA, epochs=20, batch_size=16)
    add = parser.add_argument
    add("--backbone", default="DenseNet121", help="a name in keras.applications, a keras-hub URL or a .keras file")
    add("--weights", default="imagenet", help="for keras.applications: imagenet, or a file of weights without the top")
    add("--freeze", action="store_true", help="train only the new layers")
    add("--learning-rate", type=float, default=5e-5, help="the peak of the schedule (%(default)s)")
    add("--tpu", help="the TPU to train on, such as `local`. The batch size is then for each replica.")
    args = parser.parse_args()
    if not 0 < args.learning_rate < math.inf:
        parser.error("--learning-rate must be a number above 0")
    return args


def learning_rate(epoch: int, peak: float) -> float:
    if epoch < RISING_EPOCHS:
        return peak * (0.2 + 0.8 * epoch / RISING_EPOCHS)
    return peak * 0.8 ** (epoch - RISING_EPOCHS)


def shard_public_set(target: Path) -> None:
    with tarfile.open(common.download(URL, SHA256, DATA)) as archive, tempfile.TemporaryDirectory() as photos:
        archive.extractall(photos, filter="data")
        make_shards.write_shards(Path(photos, "flower_photos"), target)


def find_shards(folder: Path, split: str) -> list[Path]:
    if not (shards := sorted((folder / split).glob("[!.]*.tfrec*"))):
        raise ValueError(f"{folder / split}: found no shards. Pass --data with {DATA}.")
    return shards


def read_shards(shards: list[Path], key: str) -> tuple[Any, list[Any]]:
    """A dataset of each JPEG with its `key`, in the shards' order, and a list of those keys. Checks every record."""
    import tensorflow as tf

    types = {"image": tf.string, key: tf.string if key == "id" else tf.int64}

    def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        example = tf.io.parse_single_example(record, {name: tf.io.FixedLenFeature([], types[name]) for name in types})
        return example["image"], example[key]

    dataset = tf.data.TFRecordDataset(list(map(str, shards))).map(parse)
    keys = []
    for shard in shards:
        try:
            for record in tf.data.TFRecordDataset(str(shard)):
                jpeg, value = parse(record)
                height, width, _ = tf.io.extract_jpeg_shape(jpeg).numpy()
                if (height, width) != (SIZE, SIZE):
                    raise ValueError(f"{shard}: the images must be {SIZE}x{SIZE}, not {width}x{height}")
                keys.append(value.numpy())
        except tf.errors.InvalidArgumentError:
            raise ValueError(f"{shard}: each record must have a JPEG as `image`, and one `{key}`") from None
        except tf.errors.OpError:
            raise ValueError(f"{shard}: this is cut short, or is not a TFRecord file. Copy it again.") from None
    if not keys:
        raise ValueError(f"{shards[0].parent}: the shards are empty. Pass --data with {DATA}.")
    return dataset.apply(tf.data.experimental.assert_cardinality(len(keys))), keys


def load_backbone(name: str, weights: str) -> tuple[Any, Any]:
    """The network, and the step that makes its input from pixels of 0 to 255."""
    import keras

    if name.endswith(".keras"):
        return keras.saving.load_model(name, compile=False), keras.layers.Identity()
    if "://" in name:
        import keras_hub

        converter = keras_hub.layers.ImageConverter.from_preset(name)
        rescale = keras.layers.Rescaling(converter.scale or 1, converter.offset or 0)
        return keras_hub.models.Backbone.from_preset(name), rescale
    if not callable(application := getattr(keras.applications, name, None)):
        raise ValueError("keras.applications has no such model")
    network = application(include_top=False, weights=weights, input_shape=(SIZE, SIZE, 3))
    return network, sys.modules[application.__module__].preprocess_input


def build_model(args: argparse.Namespace, classes: int) -> Any:
    import keras
    from keras import layers

    image = keras.Input((SIZE, SIZE, 3))
    x = layers.RandomContrast(0.2)(layers.RandomFlip("horizontal")(image))
    try:
        with common.taking_turns("backbone"):
            backbone, preprocess = load_backbone(args.backbone, args.weights)
        x = layers.GlobalAveragePooling2D()(backbone(preprocess(x)))
    except ModuleNotFoundError:
        raise
    except Exception as error:  # Keras raises a plain Exception when a download fails
        raise ValueError(
            f"cannot use the backbone {args.backbone} ({str(error)[:300]}). "
            "Without a network, pass --weights with a local file, or --backbone with a .keras file."
        ) from None
    backbone.trainable = not args.freeze
    x = layers.Dense(256, activation="relu")(layers.Dropout(0.3)(x))
    model = keras.Model(image, layers.Dense(classes, activation="softmax")(layers.Dropout(0.3)(x)))
    model.compile(optimizer="adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def connect_tpu(name: str) -> Any:
    import tensorflow as tf

    try:
        return tf.distribute.TPUStrategy(tf.distribute.cluster_resolver.TPUClusterResolver.connect(name))
    except (ImportError, RuntimeError, ValueError, tf.errors.OpError) as error:
        raise ValueError(f"cannot use the TPU {name} ({error}). Name another in --tpu, or leave that out.") from None


def plot_accuracy(figure: Any, history: dict[str, list[float]], path: Path) -> None:
    axes = figure.subplots(subplot_kw={"xlabel": "Epoch", "ylabel": "Accuracy"})
    for key, label in (("accuracy", "Training"), ("val_accuracy", "Validation")):
        axes.plot(range(1, len(history[key]) + 1), history[key], marker="o", label=label)
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    with common.reporting_bad_input():
        args = parse_args()
        folder = args.data or common.cached("flower_photos_shards", shard_public_set)
        shards = {split: find_shards(folder, split) for split in ("train", "val", "test")}
        output = common.output_folder()

        import keras
        import tensorflow as tf
        from matplotlib.figure import Figure

        tpu = connect_tpu(args.tpu) if args.tpu else None
        keras.utils.set_random_seed(args.seed)
        train, train_labels = read_shards(shards["train"], "class")
        val, val_labels = read_shards(shards["val"], "class")
        test, ids = read_shards(shards["test"], "id")
        if min(train_labels + val_labels) < 0:
            raise ValueError(f"{folder}: classes count from 0, and one is {min(train_labels + val_labels)}")
        with tpu.scope() if tpu else nullcontext():
            model = build_model(args, classes=int(max(train_labels + val_labels)) + 1)

    def decode(jpeg: tf.Tensor, key: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.cast(tf.ensure_shape(tf.io.decode_jpeg(jpeg, channels=3), (SIZE, SIZE, 3)), "float32"), key

    def batches(dataset: tf.data.Dataset) -> tf.data.Dataset:
        batch_size = args.batch_size * (tpu.num_replicas_in_sync if tpu else 1)
        return dataset.map(decode, tf.data.AUTOTUNE).batch(batch_size).prefetch(tf.data.AUTOTUNE)

    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, _: learning_rate(epoch, args.learning_rate)),
        keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
    ]
    history = model.fit(
        batches(train.shuffle(2048)),
        validation_data=batches(val),
        epochs=args.epochs,
        callbacks=callbacks,
        shuffle=False,
        verbose=2,
    ).history
    model.save(output / "flowers.keras")
    plot_accuracy(Figure(), history, output / "accuracy.png")

    # The ids and the images come from two passes over the shards, so `test` must keep its order.
    labels = model.predict(batches(test).map(lambda images, _: images), verbose=0).argmax(axis=1)
    with open(output / "submission.csv", "w", newline="", encoding="utf-8") as file:
        rows = zip((id.decode(errors="replace") for id in ids), labels, strict=True)
        csv.writer(file, lineterminator="\n").writerows([("id", "label"), *rows])
    print(f"val_accuracy={history['val_accuracy'][np.argmin(history['val_loss'])]:.4f}")  # of the restored epoch


if __name__ == "__main__":
    main()
