"""N workers against stock Keras in one process, over every case in `support/scripts/cases/`."""

from importlib.metadata import version

import numpy as np
import pytest

from case_runner import ALONE, CaseRunner, case_names
from lab import EQUAL_SHARES, largest_gap, thorough, warnings_in

pytestmark = [pytest.mark.xdist_group("exact"), pytest.mark.timeout(3000)]

BOUND = 1e-5

# Each kind of input, loss, step, optimizer and layer has a case in the default run, and so has each correction.
# Those listed here are further instances.
FURTHER = """
    dataset_from_files dataset_of_unknown_length dataset_padded dataset_repeated data_frames py_dataset_threads
    reduction_mean reduction_weighted reduction_none masked_weighted masked_mean_by_hand added_loss
    custom_step_guide custom_step_decorated custom_step_decorated_bare decorated_step_run_eagerly autoencoder_keras
    autoencoder_tf optimizer_global_clipnorm optimizer_clipvalue optimizer_weight_decay optimizer_schedule optimizer_ema
    optimizer_loss_scale embedding_adagrad embedding_adam xla_with_dropout batch_norm_masked dropout_others
    dropout_recurrent attention augmentation augmentation_in_the_dataset other_sources_of_noise frozen_then_tuned
    lookups_of_every_kind lookups_of_varying_length lookups_in_custom_step_bare lookups_in_custom_step_decorated
    lookups_compiled_xla lookups_compiled_eagerly uncut_validation_of_a_layer strategy_experimental strategy_mirrored
    strategy_current scope_reads_no_batch_ahead subclassed
"""
CASES = list(case_names())
LEFT_OUT = {*FURTHER.split(), *(f"random_model_{number}" for number in range(14) if number != 8)}
assert LEFT_OUT.issubset(CASES)
# Three workers on two cores are slow. By default they take the cases where a third worker changes the most.
ON_THREE = {"fewer_rows_than_workers", "dropout_plain", "large_layers"}

UNCUT = "the metric {} depends on how the batch is cut, so every worker runs the whole batch in {}"
UNCUT_WARNINGS = {
    "uncut_test_step": UNCUT.format("rows", "validation"),
    "uncut_validation_of_a_layer": UNCUT.format("loss", "validation"),
    "uncut_for_its_logs": UNCUT.format("worst", "training"),
}
KNOWN_WARNINGS = ("train_on_batch", "in parallel", "stateful ops", "new train function", *UNCUT_WARNINGS.values())


@pytest.fixture(scope="module")
def runner(request, shared_lab):
    """It learns from the parameters of the selected tests which cases can share a start."""
    wanted = []
    for item in request.session.items:
        if item.path == request.path:
            given = item.callspec.params
            wanted += [(name, 2) for name in given.get("killed", [])]
            wanted += [(given["case"], count) for count in (ALONE, given.get("workers")) if "case" in given]
    return CaseRunner(shared_lab, shared_lab.copy("run_cases.py", "cases"), wanted)


@pytest.mark.parametrize(
    ("case", "workers"),
    [thorough(name, 2) if name in LEFT_OUT else (name, 2) for name in CASES]
    + [(name, 3) if name in ON_THREE else thorough(name, 3) for name in CASES],
)
def test_every_worker_has_the_single_process_answer(runner, case, workers):
    expected, outcome = runner.reference(case), runner.outcome(case, workers)
    for found in outcome.ranks:
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            # Weights have the absolute bound. A summed loss can be so large that float32 cannot resolve it.
            np.testing.assert_allclose(found[key], value, atol=BOUND, rtol=1e-6 if "history" in key else 0, err_msg=key)
        assert largest_gap(found, outcome.ranks[0]) == 0
    warnings = warnings_in(outcome.output, "tflaunch: warning")
    assert [line for line in warnings if not any(words in line for words in KNOWN_WARNINGS)] == []
    if case in UNCUT_WARNINGS:
        assert outcome.whole_output.count(UNCUT_WARNINGS[case]) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["lookups_in_a_transformer"])
def test_the_check_catches_a_shared_lookup_that_is_not_corrected(runner, lab, case):
    off = ("--env", "TFLAUNCH_DISABLE_CORRECTIONS=lookups")
    output = lab.run("up", "-n", 2, *off, lab.copy("run_cases.py", "cases"), "out", case)
    assert "the update of transformer/embedding_1/embeddings depends on how the batch is cut" in output
    assert largest_gap(lab.project / f"out/{case}-1.npz", runner.reference(case)) < BOUND


UNCHECKED = ("up", "-n", 2, "--max-restarts", 0, "--no-guard", "--no-gradient-check")


@pytest.mark.parametrize(
    ("correction", "case"),
    [
        ("gradients", "optimizer_clipnorm"),
        thorough("plain_variables", "strategy_mwms"),
        thorough("lookups", "lookups_in_a_transformer"),
        thorough("losses", "masked_mean"),
        thorough("metrics", "class_weights"),
        thorough("batch_norm", "batch_norm"),
        thorough("random_draws", "dropout_plain"),
        thorough("activity", "regularizers"),
    ],
)
def test_each_correction_is_needed(runner, lab, correction, case):
    if correction == "activity" and tuple(map(int, version("keras").split(".")[:2])) >= (3, 14):
        pytest.skip("from 3.14 on, Keras itself divides by the batch size")
    off = ("--env", f"TFLAUNCH_DISABLE_CORRECTIONS={correction}")
    process = lab.start(*UNCHECKED, *off, lab.copy("run_cases.py", "cases"), "out", case)
    assert "is switched off" in process.communicate()[0]
    if correction == "plain_variables":
        assert process.returncode == 1
    else:
        assert largest_gap(lab.project / f"out/{case}-0.npz", runner.reference(case)) > 100 * BOUND


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["arrays"])
def test_workers_must_be_weighed_by_their_rows(runner, lab, case):
    lab.copy("run_cases.py", "cases")
    lab.run(*UNCHECKED, lab.script(f"{EQUAL_SHARES}\nimport run_cases\nrun_cases.main('out', {case!r})"))
    assert largest_gap(lab.project / f"out/{case}-0.npz", runner.reference(case)) > 100 * BOUND


@pytest.mark.parametrize(
    "killed",
    [
        ["dataset", "py_dataset_plain", "generator", "lookups_in_a_transformer"],
        thorough(["dataset_repeated", "dataset_of_unknown_length", "dataset_padded"]),
        thorough(["frozen_by_a_callback", "gan", "decisions", "compiled_steps_per_execution"]),
        thorough(["frozen_then_tuned", "subclassed", "compiled_eagerly"]),
    ],
    ids=["each kind", "more inputs", "models", "more models"],
)
def test_a_kill_in_every_fit_changes_no_bit(runner, lab, killed):
    options = ("--checkpoint-every", "1steps", "--env", "KILL_EACH_FIT=1")
    lab.run("up", "-n", 2, *options, lab.copy("run_cases.py", "cases"), "out", *killed)
    status = lab.status()
    assert status["restarts"] == len(list(lab.project.glob("killed-*"))) >= len(killed)
    assert not [notice for notice in status["notices"] if "checkpoint" in notice or "twice" in notice]
    gaps = {case: largest_gap(lab.project / f"out/{case}-1.npz", runner.outcome(case, 2).ranks[0]) for case in killed}
    assert gaps == dict.fromkeys(killed, 0)
