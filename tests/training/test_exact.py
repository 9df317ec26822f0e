"""N workers against stock Keras in one process, over every case in `scripts/cases.py`."""

import ast
import sys
from importlib.metadata import version

import numpy as np
import pytest

from lab import SCRIPTS, THOROUGH, largest_gap

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("exact"), pytest.mark.timeout(1500)]

BOUND = 1e-5


def case_names():
    """Read from the source, since importing it would load TensorFlow into the test."""
    for node in ast.parse((SCRIPTS / "cases.py").read_text()).body:
        for decorator in getattr(node, "decorator_list", []):
            yield from (
                [f"{node.name}_{word.arg}" for word in decorator.keywords]
                if isinstance(decorator, ast.Call)
                else [node.name]
            )
    yield from (f"random_model_{number}" for number in range(14))


# Three workers on two cores are slow. They take one case in five, and those where a third worker changes the most.
ON_THREE = {"fewer_rows_than_workers", "embedding_adam", "batch_norm", "dropout_plain", "large_layers"}
ON_THREE |= {"lookups_of_every_kind", "uncut_for_its_logs"}
CASES = {2: list(case_names())}
CASES[3] = [name for number, name in enumerate(CASES[2]) if number % 5 == 0 or name in ON_THREE or THOROUGH]


@pytest.fixture(scope="module")
def results(shared_lab):
    script = shared_lab.copy("cases.py")
    reference = shared_lab.start(script, "1", program=sys.executable)
    outputs = {n: shared_lab.run("up", "-n", n, "--max-restarts", 0, script, n, *names) for n, names in CASES.items()}
    shared_lab.finish(reference)
    return shared_lab.project, outputs


@pytest.mark.parametrize(("case", "workers"), [(name, count) for count, names in CASES.items() for name in names])
def test_every_worker_has_the_single_process_answer(results, case, workers):
    folder, _ = results
    expected = dict(np.load(folder / f"1/{case}-0.npz"))
    for rank in range(workers):
        found = dict(np.load(folder / f"{workers}/{case}-{rank}.npz"))
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            # Weights have the absolute bound. A summed loss can be so large that float32 cannot resolve it.
            np.testing.assert_allclose(found[key], value, atol=BOUND, rtol=1e-6 if "history" in key else 0, err_msg=key)
        assert largest_gap(found, folder / f"{workers}/{case}-0.npz") == 0


UNCUT = "the metric {} depends on how the batch is cut, so every worker runs the whole batch in {}"
UNCUT_CASES = [("rows", "validation"), ("loss", "validation"), ("worst", "training")]


def test_a_step_that_runs_uncut_says_so_once(results):
    assert [results[1][2].count(UNCUT.format(*words)) for words in UNCUT_CASES] == [1, 1, 1]


def test_the_check_catches_a_shared_lookup_that_is_not_corrected(results, lab):
    off = ("--env", "TFLAUNCH_DISABLE_CORRECTIONS=lookups")
    output = lab.run("up", "-n", 2, *off, lab.copy("cases.py"), "out", "lookups_in_a_transformer")
    assert "the update of transformer/embedding_1/embeddings depends on how the batch is cut" in output
    assert (
        largest_gap(lab.project / "out/lookups_in_a_transformer-1.npz", results[0] / "1/lookups_in_a_transformer-0.npz")
        < BOUND
    )


def test_exact_cases_draw_no_other_warnings(results):
    warnings = [line for output in results[1].values() for line in output.splitlines() if "tflaunch: warning" in line]
    warnings = [line for line in warnings if not any(UNCUT.format(*words) in line for words in UNCUT_CASES)]
    # Whether input is the bottleneck depends on the machine's load.
    known = ("train_on_batch", "in parallel", "stateful ops", "new train function", "input is the bottleneck")
    assert [line for line in warnings if not any(words in line for words in known)] == []


@pytest.mark.parametrize(
    ("correction", "case"),
    [
        ("plain_variables", "strategy_mwms"),
        ("row_weights", "arrays"),
        ("lookups", "lookups_in_a_transformer"),
        ("gradients", "optimizer_clipnorm"),
        ("losses", "masked_mean"),
        ("metrics", "class_weights"),
        ("batch_norm", "batch_norm"),
        ("random_draws", "dropout_plain"),
        ("activity", "regularizers"),
    ],
)
def test_each_correction_is_needed(results, lab, correction, case):
    if correction == "activity" and tuple(map(int, version("keras").split(".")[:2])) >= (3, 14):
        pytest.skip("from 3.14 on, Keras itself divides by the batch size")
    off = ("--env", f"TFLAUNCH_DISABLE_CORRECTIONS={correction}", "--no-guard", "--no-gradient-check")
    process = lab.start(
        "up", "-n", 2, "--max-restarts", 0, "--hang-timeout", "2s", *off, lab.copy("cases.py"), "out", case
    )
    output = process.communicate()[0]
    assert "is switched off" in output
    if correction == "plain_variables":
        assert process.returncode == 1
    else:
        assert largest_gap(lab.project / f"out/{case}-0.npz", results[0] / f"1/{case}-0.npz") > 100 * BOUND


@pytest.mark.parametrize(
    "cases",
    [
        ["dataset", "dataset_repeated", "py_dataset_plain", "generator"]
        + ["dataset_of_unknown_length", "dataset_padded"] * THOROUGH,
        ["frozen_by_a_callback", "gan", "decisions", "compiled_steps_per_execution", "lookups_in_a_transformer"]
        + ["frozen_then_tuned", "subclassed", "compiled_eagerly"] * THOROUGH,
    ],
    ids=["inputs", "models"],
)
def test_a_kill_in_every_fit_changes_no_bit(results, lab, cases):
    lab.run(
        "up", "-n", 2, "--checkpoint-every", "1steps", "--env", "KILL_EACH_FIT=1", lab.copy("cases.py"), "out", *cases
    )
    assert lab.status()["restarts"] == len(list(lab.project.glob("killed-*"))) >= len(cases)
    assert not [notice for notice in lab.status()["notices"] if "checkpoint" in notice or "twice" in notice]
    gaps = {case: largest_gap(lab.project / f"out/{case}-1.npz", results[0] / f"2/{case}-0.npz") for case in cases}
    assert gaps == dict.fromkeys(cases, 0)
