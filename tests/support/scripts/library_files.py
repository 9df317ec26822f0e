"""Cases that write files through a library and read them back. `n` tells this run's files from an earlier run's."""

import bz2
import gzip
import logging.handlers
import os
import pickle
import re
import shutil
import sqlite3
import tarfile
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

CASES = {}


def case(group):
    return lambda function: CASES.setdefault(group, []).append(function)


def run(groups, folder, n, see):
    back = os.getcwd()
    for function in (function for group in groups for function in CASES[group]):
        os.makedirs(place := os.path.join(folder, function.__name__), exist_ok=True)
        os.chdir(place)
        see(place, lambda function=function: list(function(n)))
        see(f"{place} holds", lambda: sorted(re.sub(r"\d{5,}", "N", str(path)) for path in Path().rglob("*")))
        os.chdir(back)


def fails(action):
    try:
        action()
    except Exception as error:
        return f"fails with {type(error).__name__.removesuffix('Error')}"
    return "works"


@case("standard")
def archives(n):
    for opener, name in ((bz2.open, "text.bz2"), (gzip.open, "text.gz")):
        with opener(name, "at") as file:
            file.write(str(n))
        with opener(name, "rt") as file:
            yield file.read()
    Path("member").write_bytes(pickle.dumps(n))
    with tarfile.open("all.tar", "w") as tar, zipfile.ZipFile("all.zip", "a") as archive:
        tar.add("member")
        archive.write("member", f"member-{n}")
    shutil.unpack_archive("all.tar", "unpacked")
    shutil.unpack_archive("all.zip", "unpacked")
    yield [pickle.loads(path.read_bytes()) for path in sorted(Path("unpacked").iterdir())]


@case("standard")
def logs(n):
    handler = logging.handlers.RotatingFileHandler("log", maxBytes=12, backupCount=2)
    for line in range(3):
        handler.emit(logging.makeLogRecord({"msg": f"{n}.{line}"}))
    handler.close()
    yield [path.read_text() for path in sorted(Path().iterdir())]


@case("standard")
def temporary_files(n):
    with tempfile.NamedTemporaryFile("w", dir=".") as file, tempfile.TemporaryFile(dir=".") as nameless:
        print(n, file=file, flush=True)
        yield Path(file.name).read_text(), nameless.write(b"x")
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
        print(n, file=file)
    os.replace(file.name, "result")
    yield Path("result").read_text()


@case("standard")
def databases(n):
    for name, journal in (("plain.db", "delete"), ("logged.db", "wal")):
        yield fails(lambda name=name: sqlite3.connect(f"file:{name}?mode=ro", uri=True).execute("select * from t"))
        with closing(sqlite3.dbapi2.connect(Path(name))) as database, database:
            database.execute(f"pragma journal_mode={journal}")
            database.execute("create table if not exists t (n)")
            database.execute("insert into t values (?)", [n])
        with closing(sqlite3.connect(f"file:{os.path.abspath(name)}", uri=True)) as database:
            yield database.execute("select * from t").fetchall()
    yield fails(lambda: sqlite3.connect("missing/db")), fails(lambda: sqlite3.connect(":memory:"))


@case("arrays")
def arrays(n):
    import numpy as np

    values = np.full(2, n)
    np.save("a", values)
    np.savez("b", values)
    np.savetxt("c.txt", values)
    values.tofile("d")
    yield np.load("a.npy"), np.load("b.npz")["arr_0"], np.loadtxt("c.txt"), np.fromfile("d", int)
    mapped = np.memmap("mapped", int, "r+" if os.path.exists("mapped") else "w+", shape=2)
    mapped += n
    mapped.flush()
    yield np.fromfile("mapped", int)


@case("arrays")
def hdf5(n):
    import h5py

    for name, mode in (("grown.h5", "a"), ("replaced.h5", "w")):
        with h5py.File(name, mode) as file:
            file[str(n)] = n
        with h5py.File(Path(name)) as file:
            yield list(file), h5py.is_hdf5(name)
    yield fails(lambda: h5py.File("grown.h5", "x")), fails(lambda: h5py.File("missing", "r+"))


@case("extras")
def tables_and_plots(n):
    import pandas as pd
    from matplotlib import figure, image

    table = pd.DataFrame({"n": [n]})
    table.to_csv("rows.csv", mode="a", header=False)
    table.to_pickle("table.pkl.bz2")
    yield pd.read_csv("rows.csv", header=None).values.tolist(), pd.read_pickle("table.pkl.bz2").values.tolist()
    for name in ("plot.png", "plot.pdf"):
        figure.Figure((n, n), 10).savefig(name)
    yield image.imread("plot.png").shape


@case("tensorflow")
def gfile(n):
    import tensorflow as tf

    io = tf.io.gfile
    io.makedirs("out/inner/")
    io.mkdir("out")
    for name, mode in (("out/grown", "a"), ("out/inner/.replaced", "w"), (f"out/inner/{n}", "w")):
        with io.GFile(name, mode) as file:
            file.write(str(n))
        yield io.GFile(name).read(), io.stat(name).length
    yield fails(lambda: io.copy("out/grown", "out/inner/.replaced")), fails(lambda: io.rename("out/grown", "out/inner"))
    yield fails(lambda: io.remove("missing")), fails(lambda: io.listdir("missing")), fails(lambda: io.rmtree("missing"))
    yield fails(lambda: io.GFile("missing").read()), fails(lambda: io.GFile("missing/file", "w").write(""))
    io.copy("out/grown", "copy", overwrite=True)
    tf.io.write_file(f"file://{os.getcwd()}/written", str(n))
    tf.function(lambda name: tf.io.write_file(name, str(n)) and None)(tf.constant("made/by/graph"))
    yield [tf.io.read_file(name).numpy() for name in ("copy", "written", "made/by/graph")]
    if io.exists("old"):
        io.rmtree("old")
    io.rename("out", "old")
    io.makedirs("out")
    io.rename("copy", "out/grown", overwrite=True)
    io.remove(path=f"old/inner/{n}")
    yield io.isdir("old"), io.exists("copy"), sorted((top, sorted(a), sorted(b)) for top, a, b in io.walk("."))
    for pattern in ("*", "old", "o*/*", "old/inner/*", "./[^n]ld/?rown", os.path.abspath("*/g*"), "missing/*"):
        yield sorted(io.glob(pattern)), tf.io.matching_files(pattern).numpy().tolist()


@case("tensorflow")
def records(n):
    import tensorflow as tf

    shutil.rmtree("data[1]", ignore_errors=True)
    os.mkdir("data[1]")
    for name in ("data[1]/same.rec", f"data[1]/{n}.rec", "top.rec"):
        with tf.io.TFRecordWriter(name) as writer:
            writer.write(f"{name} {n}")
    Path("lines.csv").write_text(f"{n}\n")
    files = tf.data.Dataset.list_files(["*/*.rec", os.path.abspath("*.rec")], shuffle=False)
    for dataset in (
        files.interleave(lambda name: tf.data.TFRecordDataset(name).cache()),
        tf.data.TextLineDataset("lines.csv"),
        tf.data.FixedLengthRecordDataset("lines.csv", 1),
        tf.data.experimental.CsvDataset("lines.csv", [tf.int32]),
        tf.data.Dataset.from_tensors("lines.csv").map(tf.io.read_file),
    ):
        yield list(dataset.as_numpy_iterator())
    os.chdir("data[1]")
    names = tf.data.Dataset.from_tensor_slices(["../lines.csv", "./../../../library_files.py"])
    yield [text[:9] for text in names.map(tf.io.read_file).as_numpy_iterator()]
    os.chdir("..")


@case("tensorflow")
def caches(n):
    import tensorflow as tf

    for path in Path().glob("cleared*"):
        path.unlink()
    for name in ("kept", "cleared"):
        for size in (n, 5):
            yield list(tf.data.Dataset.range(size).cache(name).as_numpy_iterator())


@case("tensorflow")
def checkpoints(n):
    import tensorflow as tf

    value = tf.Variable(0)
    checkpoint = tf.train.Checkpoint(value=value)
    manager = tf.train.CheckpointManager(checkpoint, "managed/inner", max_to_keep=2)
    manager.restore_or_initialize()
    for _ in range(3):
        value.assign_add(n)
        yield manager.save()
    checkpoint.write("single")
    tf.function(lambda: checkpoint.write("traced"))()
    for path in ("single", "traced", tf.train.latest_checkpoint("managed/inner")):
        value.assign(0)
        checkpoint.read(path).expect_partial()
        yield int(value), tf.train.load_variable(path, "value/.ATTRIBUTES/VARIABLE_VALUE")


def constant_model(n):
    import keras

    return keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(n))]
    )


@case("tensorflow")
def models(n):
    import keras

    model = constant_model(n)
    shutil.rmtree("folder", ignore_errors=True)
    for name, options in (("model.keras", {}), ("model.h5", {}), (os.path.abspath("folder"), {"zipped": False})):
        model.save(name, **options)
        yield keras.saving.load_model(name).get_weights()
    model.save_weights("model.weights.h5")
    (other := constant_model(0)).load_weights("model.weights.h5")
    yield other.get_weights()
    logger = keras.callbacks.CSVLogger("log.csv", append=True)
    logger.set_model(model)
    logger.on_train_begin()
    logger.on_epoch_end(0, {"loss": n})
    logger.on_train_end()
    yield Path("log.csv").read_text()


@case("exports")
def exports(n):
    import tensorflow as tf

    constant_model(n).export("exported", verbose=False)
    loaded = tf.saved_model.load("exported")
    yield loaded.serve(tf.ones((1, 1))).numpy()
    tf.data.Dataset.range(n).save("saved")
    yield list(tf.data.Dataset.load("saved").as_numpy_iterator())
