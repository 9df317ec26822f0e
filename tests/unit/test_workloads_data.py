"""The workloads' readers, downloads and refusals. None of this loads TensorFlow."""

import csv
import gzip
import hashlib
import importlib
import io
import pickle
import re
import shutil
import sys
import tarfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import samples
from lab import PATIENCE, until
from samples import WORKLOADS, idx


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Imports a workload, in an empty folder and with no way to an outside host."""
    monkeypatch.syspath_prepend(WORKLOADS)
    monkeypatch.chdir(tmp_path)
    with samples.no_network(tmp_path / "keras") as env:
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("urllib.request._opener", None)  # it remembers the proxies
        yield importlib.import_module


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    samples.write_fashion(folder / "idx", 20, 20)
    samples.write_reviews(folder / "reviews.csv", 20)
    samples.write_photos("cifar10", folder / "cifar", train=2, test=1)
    return folder


@pytest.fixture
def data(originals, tmp_path):
    return shutil.copytree(originals, tmp_path, dirs_exist_ok=True)


def test_idx_files_are_read_gzipped_or_not(load, data):
    train, test = load("mnist_data").load(samples.fashion())
    assert (train[0].shape, test[0].shape) == ((60_000, 28, 28), (10_000, 28, 28))
    assert (list(train[1][:5]), list(test[1][:5])) == ([9, 0, 0, 3, 0], [9, 2, 1, 1, 6])
    (data / "idx/train-images-idx3-ubyte").rename(data / "idx/train-images.idx3-ubyte")
    for small, whole in zip(load("mnist_data").load(data / "idx"), (train, test), strict=True):
        np.testing.assert_array_equal(small[0], whole[0][:20])


REVIEWS = [('A "gem", truly;\nsee it. Café noir.', 1), ("Dull", 0), ("Long " * 40_000 + "film", 1)]


def table(header=("text", "label"), labels=(0, 1), row=lambda text, label: (text, label), **dialect):
    csv.writer(file := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(
        [header, *(row(text, labels[label]) for text, label in REVIEWS)]
    )
    return file.getvalue()


SAVED_FORMS = {
    "clean": table(),
    "bom": table().encode("utf-8-sig"),
    "crlf": table().replace("\n", "\r\n"),
    "gzip": gzip.compress(table().encode()),
    "utf-16 with tabs": table(delimiter="\t").encode("utf-16"),
    "semicolons": table(delimiter=";", labels=("0,0", "1,0")),
    "header case": table((" Text", "LABEL ")),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "kaggle's names": table(("review", "sentiment"), ("Negative", "positive")),
    "short labels": table(labels=("neg", "POS")),
    "booleans": table(labels=("FALSE", "TRUE")),
    "other columns": table(("", "label", "review", "text"), row=lambda text, label: (7, label, 8, text)),
    "title and blank rows": "Reviews, 2011\n\n" + table() + ",\n\n",
    "header again": table() + "text,label\n",
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_of_the_reviews_read_alike(load, tmp_path, form):
    content = SAVED_FORMS[form]
    (tmp_path / "data").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert load("imdb").read_csv(tmp_path / "data") == REVIEWS


def test_a_seeded_fifth_of_the_reviews_is_the_test_set(load, data):
    imdb = load("imdb")
    train, test = imdb.load_data(data / "reviews.csv", 0)
    assert (len(test), sorted(train + test)) == (4, sorted(samples.reviews(20)))
    assert test == imdb.load_data(data / "reviews.csv", 0)[1] != imdb.load_data(data / "reviews.csv", 1)[1]
    assert imdb.build_vocabulary([("Don't go.<br />GO!", 0)]) == ["[PAD]", "[UNK]", "go", "don't"]


def test_classes_keep_their_numbers_when_the_test_set_lacks_one(load, data):
    shutil.rmtree(data / "cifar/test/airplane")
    for litter in ("train/.DS_Store", "train/cat/._0001.jpg", "train/cat/Thumbs.db"):
        (data / "cifar" / litter).write_bytes(b"litter")
    (images, labels), (_, test_labels) = load("cifar10").read_folders(data / "cifar")
    assert (list(labels), list(test_labels)) == (sorted([*range(10)] * 2), [*range(1, 10)])
    np.testing.assert_array_equal(images[-1], Image.open(max(data.glob("cifar/train/truck/*"))))


def test_plain_class_folders_are_split_three_ways(load, data):
    names, splits = load("make_shards").find_photos(data / "cifar/train")
    assert [len(photos) for photos in splits.values()] == [16, 2, 2]
    assert len({path for photos in splits.values() for path, _ in photos}) == 20
    assert all(path.parent.name == names[label] for path, label in splits["train"] + splits["val"])


def test_the_flowers_learning_rate_rises_for_five_epochs_and_then_decays(load):
    rates = [load("flowers").learning_rate(epoch, 5e-5) for epoch in range(8)]
    assert rates == pytest.approx([1e-5, 1.8e-5, 2.6e-5, 3.4e-5, 4.2e-5, 5e-5, 4e-5, 3.2e-5])


def png(size):
    Image.new("RGB", (size, size)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


IMAGES, LABELS = "idx/train-images-idx3-ubyte", "idx/t10k-labels-idx1-ubyte"
BAD_INPUT = [
    *((name, {}, "cannot download https://.*refused.*Pass --data with a") for name in
      ("mnist_cnn", "mnist_serving", "imdb", "cifar10", "flowers")),
    ("mnist_cnn --epochs 0", {}, "--epochs: must be a whole number from 1"),
    ("imdb --batch-size 1.5", {}, "--batch-size: must be a whole number"),
    ("cifar10 --seed -1", {}, "--seed: must be a whole number from 0"),
    ("flowers --learning-rate nan", {}, "--learning-rate must be a number above 0"),
    ("mnist_cnn --epoks 1", {}, "unrecognized arguments: --epoks"),
    ("mnist_serving --class-names a,b", {}, "needs 10 different names"),
    ("mnist_cnn --data none", {}, "none: found no train-images-idx3-ubyte. Pass --data"),
    ("mnist_cnn --data idx", {IMAGES: b""}, "not an IDX file of images"),
    ("mnist_cnn --data idx", {IMAGES: idx(np.zeros((20, 28, 28)))[:-1]}, "15679 bytes of data, not 15680"),
    ("mnist_cnn --data idx", {IMAGES: gzip.compress(bytes(99))[:-9]}, "cut short"),
    ("mnist_cnn --data idx", {IMAGES: idx(np.zeros((20, 8, 8)))}, "must be 28x28, not 8x8"),
    ("mnist_cnn --data idx", {LABELS: idx(np.zeros(19))}, "20 images and 19 labels"),
    ("mnist_serving --data idx", {LABELS: idx(np.arange(20))}, "from 0 to 9, and one is 19"),
    ("imdb --data none.csv", {}, "none.csv: No such file"),
    ("imdb --data idx", {}, "Is a directory"),
    ("imdb --data a", {"a": b""}, "found no header"),
    ("imdb --data a", {"a": gzip.compress(bytes(99))[:-9]}, "cut short"),
    ("imdb --data a", {"a": b'text,label\n"Two\nlines",1\n"Cut, sho'}, "a:4: .*cut short"),
    ("imdb --data a", {"a": b"text,label\nGood, I say,1"}, "a:2: found 3 columns"),
    ("imdb --data a", {"a": b"text,label\nGood,1\nFair,3"}, "a:3: the label must be .* not '3'"),
    ("imdb --data a", {"a": b"text,label\n,1"}, "a:2: the text is empty"),
    ("imdb --data a", {"a": b"text,label\n" + b"Good,1\n" * 9}, "some positive and some negative"),
    ("cifar10 --data idx", {}, "train/ or test/ is missing. Pass --data"),
    ("cifar10 --data cifar", {"cifar/test/cat/a.png": png(32)[:60]}, "a.png: cannot read this image"),
    ("cifar10 --data cifar", {"cifar/test/cat/a.png": png(64)}, "a.png: the image must be 32x32, not 64x64"),
    ("cifar10 --data cifar", {"cifar/test/cow/a.png": png(32)}, "cow: the training set has no class"),
    ("cifar10 --data cifar", {"cifar/train/cow/a.png": png(32)}, "2 to 10 class folders, and has 11"),
    ("cifar10", {"CIFAR10_NUM_GPUS": "two"}, "CIFAR10_NUM_GPUS must be a whole number .* not 'two'"),
    ("cifar10", {"CIFAR10_NUM_CORES": "0"}, "CIFAR10_NUM_CORES must be a whole number from 1"),
    ("cifar10", {"CIFAR10_BATCHSIZE": "-4"}, "CIFAR10_BATCHSIZE must be a whole number"),
    ("cifar10 --data cifar", {"CIFAR10_PATH_SAVED_MODELS": "reviews.csv"}, "Name another in CIFAR10_PATH_SAVED"),
    ("flowers --data cifar", {}, "train: found no shards. Pass --data .*make_shards.py"),
    ("make_shards idx shards", {}, "idx: found no images"),
    ("make_shards cifar shards", {"shards/train/0.tfrec": b""}, "already holds shards"),
]  # fmt: skip


@pytest.mark.parametrize(("command", "given", "words"), BAD_INPUT, ids=[f"{c}: {w}" for c, _, w in BAD_INPUT])
def test_bad_input_is_one_line_and_exit_2_before_keras_loads(load, data, monkeypatch, capsys, command, given, words):
    for name, content in given.items():
        if isinstance(content, str):
            monkeypatch.setenv(name, content)
        else:
            (data / name).parent.mkdir(parents=True, exist_ok=True)
            (data / name).write_bytes(content)
    for module in ("keras", "tensorflow"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr("sys.argv", command.split())
    with pytest.raises(SystemExit, match="2"):
        load(command.split()[0]).main()
    assert re.fullmatch(f"error: .*{words}.*\n", capsys.readouterr().err)


@pytest.fixture
def server():
    """Serves `body` on loopback, and holds back its second half while `go` is clear."""
    state = SimpleNamespace(body=b"", requests=0, go=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            half = len(state.body) // 2
            self.send_response(200)
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(state.body[:half])
                state.go.wait(PATIENCE)
                self.wfile.write(state.body[half:])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        state.url = f"http://127.0.0.1:{http.server_port}/set"
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        state.go.set()
        yield state
        state.go.set()
        http.shutdown()


@pytest.fixture
def published(load, server, monkeypatch):
    """Imports a workload whose public set is the given bytes, on the loopback server."""

    def publish(name, body):
        server.body = body
        monkeypatch.setattr(load(name), "URL", server.url)
        monkeypatch.setattr(load(name), "SHA256", hashlib.sha256(body).hexdigest())
        return load(name)

    return publish


def tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


DOWNLOAD = """
    import sys
    sys.path.insert(0, sys.argv[1])
    import common
    print("ready", flush=True)
    print(common.download(sys.argv[2], sys.argv[3], "").stat().st_size)
"""


def test_workers_download_once_and_outlive_one_that_is_killed_midway(load, lab, server, tmp_path):
    server.body = (samples.fashion() / "t10k-images-idx3-ubyte.gz").read_bytes()
    server.go.clear()
    command = (lab.write("get.py", DOWNLOAD), WORKLOADS, server.url, hashlib.sha256(server.body).hexdigest())
    first = lab.start(*command, program=sys.executable)
    until(lambda: any(path.stat().st_size for path in tmp_path.glob("keras/datasets/set.part")))
    others = [lab.start(*command, program=sys.executable) for _ in range(3)]
    assert [other.stdout.readline() for other in others] == ["ready\n"] * 3
    first.kill()
    until(lambda: server.requests == 2)
    assert not (tmp_path / "keras/datasets/set").exists()
    server.go.set()
    assert [lab.finish(other).split()[-1] for other in others] == [str(len(server.body))] * 3
    assert server.requests == 2 and (tmp_path / "keras/datasets/set").read_bytes() == server.body


def test_a_download_that_is_cut_short_is_not_kept(published, server):
    images, labels = samples.fashion_split("t10k", 9)
    np.savez(file := io.BytesIO(), x_train=images[:6], y_train=labels[:6], x_test=images[6:], y_test=labels[6:])
    mnist = published("mnist_data", file.getvalue())
    server.body = server.body[:-1]
    with pytest.raises(ValueError, match=r"incomplete.*Pass --data"):
        mnist.load(None)
    server.body = file.getvalue()
    train, test = mnist.load(None)
    assert (train[0].shape, list(test[1])) == ((6, 28, 28), list(labels[6:]))


def test_the_public_reviews_keep_their_own_split(published):
    files = {
        "train/pos/0_9.txt": b"Good",
        "train/unsup/0_0.txt": b"?",
        "train/urls_pos.txt": b"?",
        "test/neg/0_1.txt": b"Bad",
    }
    imdb = published("imdb", tar({f"aclImdb/{name}": text for name, text in files.items()}))
    assert imdb.load_data(None, 0) == ([["Good", 1]], [["Bad", 0]])


def test_the_public_cifar10_batches_become_images(load, published, data):
    (images, labels), _ = load("cifar10").read_folders(data / "cifar")
    planes = images.transpose(0, 3, 1, 2).reshape(20, -1)
    files = {
        f"cifar-10-batches-py/{name}": pickle.dumps({"data": planes[n : n + 1], "labels": [int(labels[n])]})
        for n, name in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"])
    }
    train, test = published("cifar10", tar({**files, "cifar-10-batches-py/readme.html": b""})).read_public_set()
    np.testing.assert_array_equal(np.concatenate([train[0], test[0]]), images[:6])
    assert (list(train[1]), list(test[1])) == ([0, 0, 1, 1, 2], [2])
