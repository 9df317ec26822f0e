"""Classify CIFAR-10's photos with a convolutional network, and time the training.

Honours CIFAR10_NUM_GPUS, CIFAR10_NUM_CORES, CIFAR10_BATCHSIZE, CIFAR10_PATH_SAVED_MODELS and
CIFAR10_PATH_TENSORBOARD_LOGS where they are set.
"""

import importlib.util
import os
import pickle
import tarfile
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import common
import numpy as np

URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/cifar-10-python.tar.gz"
SHA256 = "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"
DATA = "a folder with train/ and test/, each with one folder of 32x32 images for each class"
CLASSES = 10

Split = tuple[np.ndarray, np.ndarray]


def number_from(variable: str, least: int, most: int = 2**31 - 1) -> int | None:
    text = os.environ.get(variable)
    return common.whole_number(least, most, variable)(text) if text else None


def folder_from(variable: str, default: str) -> Path:
    folder = Path(os.environ.get(variable) or common.output_folder() / default).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot make the folder {folder} ({error.strerror}). Name another in {variable}.") from None
    return folder


def read_image(path: Path) -> np.ndarray:
    image = common.open_image(path)
    if image.size != (32, 32):
        raise ValueError(f"{path}: the image must be 32x32, not {image.width}x{image.height}")
    return np.asarray(image)


def read_folders(folder: Path) -> list[Split]:
    if not ((folder / "train").is_dir() and (folder / "test").is_dir()):
        raise ValueError(f"{folder}: train/ or test/ is missing. Pass --data with {DATA}.")
    names, train = common.class_folders(folder / "train")
    if not 2 <= len(names) <= CLASSES:
        raise ValueError(f"{folder / 'train'}: needs 2 to {CLASSES} class folders, and has {len(names)}")
    return [
        (np.stack([read_image(path) for path, _ in files]), np.array([label for _, label in files]))
        for files in (train, common.class_folders(folder / "test", names)[1])
    ]


def read_public_set() -> list[Split]:
    with tarfile.open(common.download(URL, SHA256, DATA)) as archive:
        batches = {
            Path(member.name).name: pickle.load(archive.extractfile(member), encoding="latin-1")
            for member in archive
            if "_batch" in member.name
        }
    splits = []
    for names in ([f"data_batch_{number}" for number in range(1, 6)], ["test_batch"]):
        planes, labels = (np.concatenate([batches[name][key] for name in names]) for key in ("data", "labels"))
        splits.append((planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels))
    return splits


def use_devices(gpus: int | None, cores: int | None) -> AbstractContextManager[Any]:
    """The scope in which to build the model."""
    import tensorflow as tf

    if cores:
        tf.config.threading.set_intra_op_parallelism_threads(cores)
        tf.config.threading.set_inter_op_parallelism_threads(cores)
    if gpus is None or "TF_CONFIG" in os.environ:  # in a cluster, the launcher gives out the GPUs
        return nullcontext()
    found = tf.config.list_physical_devices("GPU")
    if gpus > len(found):
        common.fail(f"CIFAR10_NUM_GPUS is {gpus}, but TensorFlow finds {len(found)}. Lower it, or unset it.")
    tf.config.set_visible_devices(found[:gpus], "GPU")
    return tf.distribute.MirroredStrategy().scope() if gpus else nullcontext()


def build_model() -> Any:
    import keras
    from keras import layers

    model = keras.Sequential([keras.Input((32, 32, 3)), layers.Rescaling(1 / 255)])
    for filters in (32, 64):
        model.add(layers.Conv2D(filters, 3, padding="same", activation="relu"))
        model.add(layers.Conv2D(filters, 3, activation="relu"))
        model.add(layers.MaxPooling2D())
        model.add(layers.Dropout(0.25))
    model.add(layers.Flatten())
    model.add(layers.Dense(512, activation="relu"))
    model.add(layers.Dropout(0.5))
    model.add(layers.Dense(CLASSES, activation="softmax"))
    model.compile(keras.optimizers.RMSprop(1e-4), loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main() -> None:
    with common.reporting_bad_input():
        gpus, cores = number_from("CIFAR10_NUM_GPUS", 0, 1024), number_from("CIFAR10_NUM_CORES", 1, 1024)
        batch_size = number_from("CIFAR10_BATCHSIZE", 1) or 32
        args = common.training_options(__doc__, data=DATA, epochs=200, batch_size=batch_size).parse_args()
        train, test = read_folders(args.data) if args.data else read_public_set()
        models = folder_from("CIFAR10_PATH_SAVED_MODELS", "saved_models")
        logs = folder_from("CIFAR10_PATH_TENSORBOARD_LOGS", "tensorboard")

    import keras
    import tensorflow as tf

    scope = use_devices(gpus, cores)
    keras.utils.set_random_seed(args.seed)
    with scope:
        model = build_model()

    gpus = min(1, len(tf.config.get_visible_devices("GPU"))) if gpus is None else gpus
    name = f"cifar10_gpus{gpus}_cores{cores or os.cpu_count()}_batch{args.batch_size}_{time.strftime('%Y%m%d-%H%M%S')}"
    callbacks = [saver := keras.callbacks.ModelCheckpoint(str(models / f"{name}.keras"))]
    if importlib.util.find_spec("tensorboard"):
        callbacks.append(keras.callbacks.TensorBoard(str(logs / name)))

    start = time.monotonic()
    history = model.fit(*train, args.batch_size, args.epochs, validation_data=test, callbacks=callbacks, verbose=2)
    print(f"Saved {saver.filepath}")
    print(f"duration_seconds={time.monotonic() - start:.1f}")
    print(f"test_accuracy={history.history['val_accuracy'][-1]:.4f}")


if __name__ == "__main__":
    main()
