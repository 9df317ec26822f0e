"""Notebooks that do not train."""

import json
import venv

import pytest

from command_line import call
from tflaunch.wire import notebooks
from ways_in import notebook

DIE_ONCE = "import os\nif os.environ['TFLAUNCH_ATTEMPT'] == '0':\n    os.kill(os.getpid(), 9)"


def test_magics_commands_and_displays(light):
    light.write("books/data.txt", "beside the notebook")
    book = notebook(
        light,
        "%matplotlib notebook\nimport os, matplotlib.pyplot as plt\n%env GREETING=hello",
        "name = 'a b'\nfor number in range(2):\n    !echo '{name}' $number >> marks.txt",
        "lines = !cat marks.txt\nassert lines == ['a b 0', 'a b 1']\n!exit 3\nassert _exit_code == 3",
        "%%bash --out said\necho bash >> marks.txt; echo $GREETING",
        "%%writefile made.py\nVALUE = 5",
        "%%capture\nimport made\nprint('hidden')",
        "%time total = made.VALUE + 1\nassert said == 'hello\\n'\ndisplay({'total': total})\nopen('data.txt').read()",
        "plt.plot([1, 2])\nplt.show()\nplt.figure()\nplt.plot([2, 1]);",
        "%tensorboard --logdir logs",
        "def local(word):\n    %time print(word * 2)\n    %env WORD=$word\nlocal('ab')\nassert os.environ['WORD'] == 'ab'",
        "import asyncio\nawait asyncio.sleep(0)\n'silenced';",
        name="books/book.ipynb",
    )
    output = light.run("up", "-n", 2, book)
    assert (light.project / "books/marks.txt").read_text() == "a b 0\na b 1\nbash\n"
    assert all(shown in output for shown in ("{'total': 6}", "'beside the notebook'", "abab", "is left out", "figures"))
    assert "hidden" not in output and "silenced" not in output
    assert sorted(path.name for path in light.folder().glob("figures/*")) == ["cell-8-1.png", "cell-8-2.png"]


@pytest.mark.parametrize(
    ("cell", "place"),
    [
        ("\n\n!echo a \\\n  b\n1 / 0", "cell 2, line 5"),
        ("%%time\n\nfail()", "cell 1, line 2"),
        ("%%capture\nx = 1\n1 / 0", "cell 2, line 3"),
        ("x = 1\n%time 1 / 0", "cell 2, line 2"),
        ("x = 1\n%nothing", "cell 2, line 2"),
    ],
)
def test_an_error_ends_the_run_and_names_its_cell_and_line(light, cell, place):
    book = notebook(light, "def fail():\n    1 / 0", cell, "open('after', 'w')")
    output = light.run("up", "--max-restarts", 0, book, code=1)
    assert f"({place})" in light.status()["failures"][0]["message"]
    assert 'book.ipynb, cell 2", line' in output and not (light.project / "after").exists()


def test_a_recovery_leaves_out_finished_commands_and_waits_for_edits(light):
    cells = ["!echo first >> marks.txt", "!cp other.ipynb book.ipynb", DIE_ONCE, "!echo last >> marks.txt"]
    notebook(light, "raise SystemExit(5)", name="other.ipynb")
    light.run("up", "-n", 2, notebook(light, *cells))
    assert (light.project / "marks.txt").read_text() == "first\nlast\n"


@pytest.mark.parametrize(
    "cells",
    [
        ["!echo data > a.txt", "import os\ntext = open('a.txt').read()\nos.remove('a.txt')"],
        ["%%writefile a.txt\nda", "!sed -i s/da/data/ a.txt", "text = open('a.txt').read()"],
    ],
    ids=["removed", "rewritten"],
)
def test_a_recovery_repeats_commands_whose_work_python_has_undone(light, cells):
    light.run("up", "--max-restarts", 1, notebook(light, *cells, "assert text == 'data\\n'", DIE_ONCE))


@pytest.mark.thorough
@pytest.mark.parametrize(("line", "is_loaded"), [("!echo pip install -U keras", False), ("!echo hello", True)])
def test_tensorflow_is_not_loaded_ahead_of_an_install(lab, line, is_loaded):
    lab.run(
        "up", "--max-restarts", 0, notebook(lab, line, f"import sys\nassert ('keras' in sys.modules) is {is_loaded}")
    )


def test_a_notebook_from_elsewhere_works_in_its_folder_under_any_locale(light):
    notebook(light, "print('é')\n!echo done > mark", name="books/a b.ipynb")
    (light.project / "other").mkdir()
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    light.run("up", "../books/a b.ipynb", cwd=light.project / "other", env=ascii_only)
    assert (light.folder() / "logs/attempt-0/rank-0.log").read_text() == "é\n"
    assert (light.project / "books/mark").exists()


def test_a_sweep_minds_a_notebooks_code_and_not_its_prose(light):
    book = notebook(light, "!echo $LR > mark")
    command = ("sweep", "--name", "s", "--parallel", 2, "--env-grid", "LR=1,2", book)
    light.run(*command)
    assert [(light.home / f"runs/s.{n}/outputs/mark").read_text() for n in (1, 2)] == ["1\n", "2\n"]
    light.write(book, (light.project / book).read_text().replace("# Title", "# Another"))
    light.run(*command)
    assert book in light.run(*command[:-1], notebook(light, "x = 1"), code=2)


def test_a_search_runs_a_command_once_and_takes_new_arguments(light):
    study = """
    import sys, optuna
    study = optuna.create_study(storage=sys.argv[1] or None)
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=4)
    """
    assert "in memory" in light.run("tune", "-n", 2, notebook(light, "!echo ran >> marks", study), "", code=1)
    light.run("restart", "book-1", "--", "sqlite:///study.db")
    assert (light.project / "marks").read_text() == "ran\n" * 2
    assert light.status("book-1")["args"] == ["sqlite:///study.db"]


def test_a_worker_knows_that_another_has_passed_its_cell(light):
    alone = "import os, time\nif os.environ['TFLAUNCH_RANK'] == '0':\n    open('mine', 'w').close()"
    later = "while not os.listdir('.').count('mine'):\n    time.sleep(0.01)"
    patience = "from tflaunch.worker.files import waiting\nwaiting.PATIENCE = 1e9"
    light.run("up", "-n", 2, notebook(light, patience, alone, later))


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda lab: lab.write("book.ipynb", "print(1)"), "no Jupyter notebook"),
        (lambda lab: lab.write("book.ipynb", "[]"), "no Jupyter notebook"),
        (lambda lab: lab.write("book.ipynb", '{"nbformat": 4}'), "no Jupyter notebook"),
        (lambda lab: notebook(lab), "it has no code"),
        (lambda lab: notebook(lab, "x <- 1", kernelspec={"language": "R"}), "its language is r"),
        (lambda lab: notebook(lab, "x = 1", "!ls\nif x\n  pass"), "book.ipynb, cell 2, line 2: the cell has a syntax"),
        (lambda lab: "book.ipynb", "cannot read the notebook book.ipynb"),
    ],
)
def test_a_notebook_that_cannot_run_starts_nothing(light, make, said):
    assert said in call(light, "up", make(light), code=2)


def test_a_python_without_ipython_is_told_what_to_install(light, tmp_path):
    venv.create(tmp_path / "bare")
    output = light.run("up", "--python", tmp_path / "bare/bin/python", notebook(light, "x = 1"), code=1)
    assert "Install ipython and nbformat" in output and "Traceback" not in output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_format_before_4_is_read(encoding):
    cell = {"cell_type": "code", "input": ["x = 'é'\r\n", "x"], "language": "python", "outputs": [], "metadata": {}}
    old = {"nbformat": 3, "nbformat_minor": 0, "metadata": {"name": ""}, "worksheets": [{"cells": [cell]}]}
    assert notebooks.code_cells(json.dumps(old, ensure_ascii=False).encode(encoding)) == ["x = 'é'\nx"]
