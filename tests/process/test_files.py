"""Workers that share a disk leave the files that plain `python` leaves. These scripts need no TensorFlow."""

import re
import shutil
import sqlite3
import tarfile
import textwrap
from contextlib import closing
from pathlib import Path

import pytest
import wrapt

from file_scripts import assert_as_plain_python
from lab import OLDEST_PYTHON, need


@pytest.mark.parametrize("workers", [2, 3])
def test_random_changes_with_random_delays(light, workers):
    assert_as_plain_python(light, workers, range(10 * workers, 10 * workers + 10), 40)


def test_random_changes_under_the_oldest_python(light, tmp_path):
    need(OLDEST_PYTHON.exists(), "scripts/setup-oldest-python")
    shutil.copytree(Path(wrapt.__file__).parent, tmp_path / "with-tensorflow/wrapt")
    light.env["PYTHONPATH"] = str(tmp_path / "with-tensorflow")
    assert_as_plain_python(light, 2, range(5), 40, OLDEST_PYTHON)


HEAD = """
import datetime, glob, json, logging, multiprocessing, os, shutil, sqlite3, tarfile, threading, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tflaunch.worker.files import waiting

RANK, ATTEMPT = int(os.environ["TFLAUNCH_RANK"]), int(os.environ["TFLAUNCH_ATTEMPT"])
waiting.PATIENCE = 10_000  # so that a test can pass only by what the workers tell each other

def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)

def fail_once():
    os.mkdir(f"all-came-{ATTEMPT}")
    if ATTEMPT == 0:
        os._exit(9) if RANK == 1 else threading.Event().wait()
"""


def up(lab, source, workers=2, restarts=0, code=0):
    script = lab.write("script.py", HEAD + textwrap.dedent(source))
    return lab.run("up", "-n", workers, "--max-restarts", restarts, script, code=code)


def texts(lab, pattern):
    return {str(path.relative_to(lab.project)): path.read_text() for path in lab.project.glob(pattern)}


def test_ranks_keep_their_own_files_and_read_each_others(light):
    source = """
        log = open("shared.log", "a")
        Path(f"part-{RANK}.txt").write_text(str(RANK))
        Path(f"part-{int(time.time())}-{RANK}.own").write_text("")
        Path(f"part-{os.getpid()}.own").write_text("")
        Path(f"part-{100000 * (RANK + 1)}.own").write_text("")
        Path("who.txt").write_text(str(RANK))
        if RANK == 0:
            log.write("the chief's line")
        for turn in range(3):  # each waits in a loop for a file that only another writes
            if RANK == turn:
                Path("new").write_text(str(turn))
                os.replace("new", f"turn-{turn}.txt")
            wait_for(f"turn-{turn}.txt")
            assert Path(f"turn-{turn}.txt").read_text() == str(turn)
        if RANK == 2:
            os.mkdir("last")
        os.mkdir("all")
        assert [Path(f"part-{rank}.txt").read_text() for rank in range(3)] == ["0", "1", "2"] and os.path.isdir("last")
    """
    up(light, source, workers=3)
    assert len(texts(light, "part-*.txt")) == 3 and len(texts(light, "part-*.own")) == 9
    assert texts(light, "who.txt") | texts(light, "*.log") == {"who.txt": "0", "shared.log": "the chief's line"}


def test_threads_and_child_processes_make_each_change_once(light):
    source = """
        def write(number):
            Path(f"made/{number}").write_text(str(number))
            assert Path(f"made/{number}").read_text() == str(number)
            with open("rows.txt", "a") as file:
                file.write(f"{number}\\n")

        os.mkdir("made")
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(write, range(20)))
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(write, range(20, 40))
            os.mkdir("written")
            pool.map(os.remove, [f"made/{number}" for number in range(39)])
    """
    up(light, source)
    assert texts(light, "made/*") == {"made/39": "39"}
    assert sorted(map(int, (light.project / "rows.txt").read_text().split())) == list(range(40))


def test_a_rotating_log_has_each_line_once_though_the_workers_lines_differ(light):
    source = """
        import logging.handlers
        handler = logging.handlers.RotatingFileHandler("train.log", maxBytes=50, backupCount=99)
        logging.basicConfig(handlers=[handler], format="%(message)s")
        for number in range(60):
            logging.error("%d%s", number, " from a follower" * RANK)
    """
    up(light, source)
    logs = texts(light, "train.log*")
    assert len(logs) > 2 and sorted(map(int, "".join(logs.values()).split())) == list(range(60))


def test_a_number_that_is_not_the_time_names_another_file_after_a_recovery(light):
    source = """
        for step in (100000, 200000):
            if not os.path.exists(f"model-{step}"):
                Path(f"model-{step}").write_text(str(step))
                fail_once()
    """
    up(light, source, restarts=1)
    assert texts(light, "model-*") == {"model-100000": "100000", "model-200000": "200000"}


def test_an_error_of_the_system_is_shown_at_the_scripts_own_line(light):
    output = up(light, "open('missing/file', 'w')", code=1)
    assert "FileNotFoundError: [Errno 2] No such file or directory: 'missing/file'" in output
    assert re.findall(r'File ".*/(.*)", line', output) == ["script.py"]


def test_a_worker_that_is_computing_at_an_earlier_line_is_waited_for(light):
    source = """
        os.mkdir("started")
        waiting.PATIENCE, waiting.BUSY = 1.5, 0.001
        began = time.monotonic()
        while RANK == 1 and time.monotonic() < began + 3:
            sum(range(1000))
        assert not os.path.exists("out")
        os.mkdir("out")
    """
    up(light, source)
    assert (light.project / "out").is_dir()


def test_a_worker_that_was_given_up_on_destroys_nothing(light):
    light.write("model", "old")
    source = """
        waiting.PATIENCE = 0.2
        while RANK == 1 and not os.listdir("signals"):
            time.sleep(0.01)
        if not os.path.exists("backup"):
            os.replace("model", "backup")
            Path("model").write_text("new")
            os.mkdir("signals/saved")
        else:
            os.remove("backup")
    """
    (light.project / "signals").mkdir()
    output = up(light, source, code=1)
    assert f"it would remove {light.project}/backup" in " ".join(output.split())
    assert light.events("failure")[0]["kind"] == "diverged"
    assert texts(light, "[mb]*") == {"model": "new", "backup": "old"}


def test_large_files_are_not_copied_and_an_archive_is_fetched_once(light):
    source = """
        import http.server, urllib.request
        from tflaunch.worker.files import handles

        class Counting(http.server.SimpleHTTPRequestHandler):
            def log_request(self, *_):
                print("a request")

        def room():
            files = Path(os.environ["TFLAUNCH_RUN_DIR"]).rglob("*")
            return sum(os.lstat(path).st_blocks * 512 for path in files if os.path.lexists(path))

        handles.LARGE = 2**20
        server = http.server.HTTPServer(("127.0.0.1", 0), Counting)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urllib.request.urlretrieve(f"http://127.0.0.1:{server.server_port}/data.tar", "fetched.tar")
        with tarfile.open("fetched.tar") as archive:
            archive.extractall("data")
        os.rename("data/large", "data/moved")
        with open("data/moved", "ab") as first, open("data/moved", "r+b") as second:
            first.write(b"end")
        with open("data/moved", "r+b") as file, open("fetched.tar", "ab"):
            assert sqlite3.connect("large.db").execute("select count(*) from rows").fetchone() == (1,)
            assert room() < 2**22
    """
    (light.project / "large").write_bytes(b"x" * 2**23)
    with tarfile.open(light.project / "data.tar", "w") as archive:
        archive.add(light.project / "large", "large")
    with closing(sqlite3.connect(light.project / "large.db")) as db, db:
        db.execute("create table rows as select randomblob(8000000)")
    up(light, source)
    assert light.run("logs").count("a request") == 1
    assert (light.project / "data/moved").stat().st_size == 2**23 + 3


NAMES = {
    "strftime": "datetime.datetime.now().strftime('%Y%m%d-%H%M%S-%f')",
    "seconds": "f'run-{time.time_ns()}'",
    "next-free": "next(f'exp{n}' for n in range(9) if not os.path.exists(f'out/exp{n}'))",
}


@pytest.mark.parametrize("name", NAMES)
def test_a_recovery_goes_on_in_the_same_folder(light, name):
    source = f"""
        out = Path("out", {NAMES[name]})
        out.mkdir(parents=True)
        print("writing to", out)
        logging.basicConfig(filename=out / "train.log", format="%(message)s", level="INFO")
        logging.info("attempt %d", ATTEMPT)
        fail_once()
        assert (out / "train.log").read_text().count("attempt") == 2
    """
    up(light, source, restarts=1)
    (folder,) = [path for path in (light.project / "out").iterdir() if not path.is_symlink()]
    assert (folder / "train.log").read_text() == "attempt 0\nattempt 1\n"
    printed = set(re.findall(r"writing to (\S+)", light.run("logs", "--rank", 0)))
    assert printed and {(light.project / path).resolve() for path in printed} == {folder}
    assert len(list(folder.parent.iterdir())) == (2 if name == "seconds" else 1)


def test_a_recovery_does_not_put_the_users_files_aside_twice(light):
    for name in ("model", "out/result", "older/result", "download.zip"):
        light.write(name, f"the user's {name}")
    source = """
        if os.path.exists("model"):
            os.replace("model", "model.previous")
        Path("model").write_text("new")
        shutil.rmtree("older")
        shutil.move("out", "older")
        os.mkdir("out")
        Path("out/result").write_text("new")
        os.symlink("out", "latest")
        os.remove("download.zip")
        Path("part").write_text(f"attempt {ATTEMPT}")
        os.replace("part", "whole")
        fail_once()
    """
    up(light, source, restarts=1)
    assert texts(light, "model*") | texts(light, "o*/*") | texts(light, "[wpd]*") == {
        "model": "new",
        "model.previous": "the user's model",
        "out/result": "new",
        "older/result": "the user's out/result",
        "whole": "attempt 1",
    }
