"""Random scripts that change files and branch on what they find, and how their results are compared."""

import json
import os
import random
import sys
import textwrap
from itertools import zip_longest

NAMES = ("a", "b", "c", "d", "d/a", "d/e", "d/e/b", "f")

# Each is one statement about the paths P and Q. Most fail on some trees, and then must fail alike everywhere.
PLAIN = """
    open(P, "w").write(TEXT)
    open(P, "a").write(TEXT)
    open(P, "xb").write(TEXT.encode())
    with open(P, "r+") as f: see(f.read()); f.write(TEXT)
    with open(P, "a+") as f: f.write(TEXT); f.seek(0); see(f.read())
    with open(P, "a") as f: see(f.tell()); f.write(TEXT); f.flush(); see(os.path.getsize(P), open(P).read())
    with os.fdopen(os.open(P, os.O_WRONLY | os.O_CREAT | os.O_APPEND), "w") as f: f.write(TEXT)
    Path(P).write_text(Path(Q).read_text(errors="replace")[:40] + TEXT, errors="replace")
    Path(P).touch()
    Path(P).mkdir(parents=True)
    Path(P).unlink()
    see(Path(P).rename(Q).name)
    os.mkdir(P)
    os.makedirs(P, exist_ok=True)
    os.remove(P)
    os.rmdir(P)
    os.replace(P, Q)
    os.truncate(P, 3)
    os.path.exists(P) and os.replace(P, Q); open(P, "w").write(TEXT)
    shutil.rmtree(P, ignore_errors=True); os.makedirs(P); open(f"{P}/a", "w").write(TEXT)
    shutil.rmtree(P)
    shutil.copy(P, Q)
    os.path.isfile(P) and shutil.move(P, Q)
    shutil.copytree("d/e", "f/" + str(len(TEXT) % 3))
    see(next_free(P))
    safely(P, open(f"new.{os.getpid()}", "w"), TEXT)
    safely(P, tempfile.NamedTemporaryFile("w", dir=".", delete=False), TEXT)
    with tempfile.TemporaryDirectory(dir=".") as own: Path(own, "a").write_text(TEXT); shutil.copy(f"{own}/a", P)
    log(P, TEXT)
    with open(P, "wb") as f: pickle.dump(TEXT, f)
    with gzip.GzipFile(P, "wb", mtime=0) as f: f.write(TEXT.encode())
    see(insert("rows.db", TEXT))
    see(os.path.exists(P), os.path.isdir(Q))
    see(sorted(os.listdir(P)))
    open(own := f"own.{os.getpid()}", "w").write(TEXT); os.remove(own)
    see(len(open(P, "rb").read()))
"""
OF_LIBRARIES = """
    np.save(P, np.arange(len(TEXT))); see(np.load(f"{P}.npy").tolist())
    m = np.memmap(P, "u1", "w+", shape=4); m[:] = len(TEXT); m.flush(); see(np.fromfile(P, "u1").tolist()); del m
    np.savetxt(P, np.arange(3) * len(TEXT))
    pd.DataFrame({"text": [TEXT]}).to_csv(P, mode="a", header=not os.path.exists(P))
    plt.imsave(f"{P}.png", np.eye(3) * len(TEXT))
    with h5py.File("arrays.h5", "a") as f: f[f"n{len(f)}"] = len(TEXT); see(sorted(f))
    with tf.io.gfile.GFile(P, "a") as f: f.write(TEXT)
    tf.io.gfile.rename(P, Q, overwrite=True)
    tf.io.gfile.makedirs(P)
    os.path.isfile(P) and not os.path.isdir(Q) and P != Q and tf.io.gfile.copy(P, Q)
    os.path.isdir(P) and tf.io.gfile.rmtree(P)
    tf.io.write_file(P, TEXT); see(tf.io.read_file(P).numpy().decode())
    with tf.io.TFRecordWriter(P) as f: f.write(TEXT.encode())
    see(manager().save(), manager().checkpoints)
    see([int(n) for n in tf.data.Dataset.range(3).map(chief_is_late).cache(os.path.abspath("cache"))])
"""

HEAD = """
    import glob, gzip, json, logging, os, pickle, random, shutil, sqlite3, sys, tempfile, time
    from contextlib import closing, contextmanager
    from pathlib import Path

    RANK, TOP, SEEN = os.environ.get("TFLAUNCH_RANK"), os.getcwd(), []
    delays = random.Random(RANK)

    def see(*values):
        SEEN.append([sys._getframe(1).f_lineno, *values])

    def dawdle():
        if RANK and delays.random() < 0.15:
            time.sleep(delays.random() * 0.04)

    def in_a_change(event, _):
        if event in ("os.remove", "os.rename", "os.mkdir", "os.rmdir"):
            dawdle()

    sys.addaudithook(in_a_change)

    def size(path):
        return os.path.getsize(path) if os.path.isfile(path) and not path.endswith("checkpoint") else None

    @contextmanager
    def step(number):
        dawdle()
        try:
            yield
        except Exception as error:
            see(number, type(error).__name__)
        dawdle()
        see(number, {path: size(path) for path in glob.glob("**", recursive=True)})

    def next_free(path):
        for number in range(100):
            try:
                os.mkdir(f"{path}{number}")
                return number
            except FileExistsError:
                pass

    def safely(path, temporary, text):
        with temporary:
            temporary.write(text)
        try:
            os.replace(temporary.name, path)
        except OSError:
            os.remove(temporary.name)
            raise
        see(open(path).read())

    def log(path, text):
        with closing(logging.FileHandler(path)) as handler:
            handler.handle(logging.makeLogRecord({"msg": text}))

    def insert(path, text):
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("create table if not exists rows (text)")
            db.execute("insert into rows values (?)", [text])
            return db.execute("select count(*) from rows").fetchone()
"""
FOR_LIBRARIES = """
    import h5py, keras, matplotlib.pyplot as plt, numpy as np, pandas as pd, tensorflow as tf

    def manager():
        return tf.train.CheckpointManager(tf.train.Checkpoint(v=tf.Variable(1.0)), "saved", max_to_keep=2)

    @tf.numpy_function(Tout=tf.int64)
    def chief_is_late(number):
        time.sleep(0.05 if RANK == "0" else 0)
        return number

    def fit(during):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        hook = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: during())
        with open("held", "w") as held:
            model.fit(np.ones((8, 1)), np.ones(8), epochs=2, verbose=0, callbacks=[hook])
            os.mkdir("trained")
            time.sleep(0.2 if RANK == "0" else 0)
            held.write("the chief is late with this")
        see(open("held").read())
"""


def _statements(draw, choices, count, indent):
    for _ in range(count):
        first, second = (draw.choice([repr(name), f"os.path.abspath({name!r})"]) for name in draw.choices(NAMES, k=2))
        number = draw.randrange(10 ** draw.randint(1, 6))
        yield f"{indent}with step({number}):"
        yield f"{indent}    P, Q, TEXT = {first}, {second}, 'line {number}\\n'"
        yield f"{indent}    {draw.choice(choices)}"


def script(seeds, count, *, trains=False):
    """One sequence for each seed, in a folder of its own. If it trains, a part of each lies in a callback."""
    choices = [line.strip() for line in (PLAIN + OF_LIBRARIES * trains).splitlines() if line.strip()]
    lines = [textwrap.dedent(HEAD + FOR_LIBRARIES * trains)]
    for seed in seeds:
        draw = random.Random(seed)
        lines += [f"os.chdir(TOP + '/{seed}')", *_statements(draw, choices, count, "")]
        if trains:
            lines += ["def during():", *_statements(draw, choices, count // 3, "    "), "fit(during)"]
            lines += _statements(draw, choices, count, "")
    return "\n".join([*lines, "json.dump(SEEN, open(f'{TOP}/../seen-{RANK}.json', 'w'))\n"])


def tree(folder):
    """Every path below a folder, with its bytes or its link. TensorFlow's list of checkpoints holds the time."""
    found = {}
    for path in folder.rglob("*"):
        content = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        if path.name == "checkpoint":
            content = [line for line in content.splitlines() if b"timestamp" not in line]
        found[str(path.relative_to(folder))] = content
    return {name: content for name, content in found.items() if "__pycache__" not in name}


def assert_same_trees(first, second):
    first, second = tree(first), tree(second)
    assert first.keys() == second.keys(), first.keys() ^ second.keys()
    odd = {name: (first[name], second[name]) for name in first if first[name] != second[name]}
    assert not odd, odd


def prepare(folder, seeds, count, trains=False):
    """The same script and files in `plain` and in `ours`."""
    for side in ("plain", "ours"):
        for seed in seeds:
            (folder / f"{side}/{seed}/d/e").mkdir(parents=True)
            for name in ("a", "d/a", "d/e/b"):
                (folder / f"{side}/{seed}/{name}").write_text(f"the user's {name}\n")
        (folder / side / "script.py").write_text(script(seeds, count, trains=trains))


def assert_seen_alike(folder, workers, at_least):
    expected, *seen = (json.loads((folder / f"seen-{rank}.json").read_text()) for rank in (None, *range(workers)))
    assert len(expected) > at_least
    for one in seen:
        odd = next((pair for pair in zip_longest(one, expected) if pair[0] != pair[1]), None)
        assert not odd, odd


def assert_as_plain_python(lab, workers, seeds, count, python=sys.executable, trains=False):
    """Every worker sees what plain `python` sees, and the same tree is left."""
    prepare(lab.project, seeds, count, trains)
    alone = lab.start("script.py", program=python, cwd=lab.project / "plain")
    lab.run("up", "-n", workers, "--max-restarts", 0, "--python", python, "script.py", cwd=lab.project / "ours")
    lab.finish(alone)
    assert_seen_alike(lab.project, workers, count * len(seeds) / 3)
    assert_same_trees(lab.project / "ours", lab.project / "plain")
