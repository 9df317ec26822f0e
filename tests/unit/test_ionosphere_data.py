import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPT = Path(__file__).parents[2] / "workloads" / "ionosphere.py"
DATA = SCRIPT.parent / "data" / "ionosphere.csv"
CLEAN = DATA.read_text()
HEADER = ",".join(f"a{i}" for i in range(34)) + ",class\n"

script = runpy.run_path(str(SCRIPT))
load_data, split_rows = script["load_data"], script["split_rows"]


def test_the_shipped_data_is_the_uci_set():
    x, y = load_data(DATA)
    assert (x.shape, y.shape, y.sum()) == ((351, 34), (351, 1), 225)
    assert x[0, :4].tolist() == pytest.approx([1, 0, 0.99539, -0.05889])


SAVED_FORMS = {
    "header": HEADER + CLEAN,
    "numbered header": ",".join(map(str, range(35))) + "\n" + CLEAN,
    "title": "Ionosphere; Goose Bay, 1989\n\n" + HEADER + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n" + "," * 34 + "\n", 5),
    "decimal commas": (HEADER + CLEAN).replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "upper case": CLEAN.upper(),
    "quoted": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "trailing separators": CLEAN.replace("\n", ",,\r\n"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "latin-1 title": ("Données\n" + CLEAN).encode("latin-1"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_equal_the_clean_file(tmp_path, form):
    content = SAVED_FORMS[form]
    (tmp_path / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    for got, expected in zip(load_data(tmp_path / "data.csv"), load_data(DATA), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("line", [1, 200])
@pytest.mark.parametrize(
    ("column", "cell", "words"),
    [
        (2, "?", "column 3 must be a number"),
        (0, "#N/A", "column 1 must be a number"),
        (0, "", "column 1 must be a number"),
        (2, "nan", "column 3 must be a number"),
        (2, "1e40", "column 3 must be a number"),
        (2, "1,2", "36 columns"),
        (34, "", "34 columns"),
        (34, "x", "g or b, not 'x'"),
    ],
)
def test_a_damaged_row_is_named_and_never_taken_for_a_header(tmp_path, line, column, cell, words):
    rows = [row.split(",") for row in CLEAN.splitlines()]
    rows[line - 1][column] = cell
    (tmp_path / "data.csv").write_text("\n".join(map(",".join, rows)))
    with pytest.raises(ValueError, match=f"data.csv:{line}: .*{words}"):
        load_data(tmp_path / "data.csv")


def test_the_random_split_is_seeded_and_holds_out_a_third():
    train, test = split_rows(351, "random", 0)
    assert (len(test), sorted([*train, *test])) == (116, list(range(351)))
    assert list(test) == list(split_rows(351, "random", 0)[1]) != list(split_rows(351, "random", 1)[1])


def test_the_paper_split_trains_on_the_first_200_rows():
    train, test = split_rows(351, "paper", 3)
    assert (list(train), list(test)) == (list(range(200)), list(range(200, 351)))


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--data", "none.csv"], "none.csv: No such file"),
        (["--data", "."], "Is a directory"),
        (["--data", "empty.csv"], "no rows"),
        (["--data", "short.csv", "--split", "paper"], "more than 200 rows"),
        (["--epochs", "0"], "--epochs"),
        (["--epochs", "many"], "--epochs"),
        (["--learning-rate", "nan"], "--learning-rate"),
        (["--seed", "-1"], "--seed"),
    ],
)
def test_bad_input_is_one_line_and_exit_2_before_keras_loads(tmp_path, args, words):
    (tmp_path / "empty.csv").touch()
    (tmp_path / "short.csv").write_text("\n".join(CLEAN.splitlines()[:50]))
    for module in ("keras", "tensorflow"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('imported too early')")
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    result = subprocess.run([sys.executable, SCRIPT, *args], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1 and words in result.stderr
