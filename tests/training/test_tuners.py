"""KerasTuner under `tune`, and both tuners under `up`."""

import json
import os
import signal

import pytest

from lab import made_once, thorough, until, warnings_in
from searches import whole_search


@pytest.fixture
def plain(tmp_path_factory):
    return whole_search(
        made_once(tmp_path_factory, "plain-search", lambda lab: lab.python(lab.copy("search.py"), "RandomSearch"))
    )


def test_killed_searchers_are_replaced_and_each_trial_has_its_own_weights(lab, plain):
    faults = ["*:1:epoch:kill", "*:2:scored:kill"]
    output = lab.run("tune", "-n", 2, lab.copy("search.py"), "RandomSearch", *faults, env={"http_proxy": "127.0.0.1:9"})
    trials = whole_search(lab.project)
    assert json.dumps([one["values"] for one in trials]) == json.dumps([one["values"] for one in plain])
    assert sorted((lab.project / "trials.log").read_text().split()) == list("0123")
    assert output.count("is replaced") == 2 and lab.status("search-1")["restarts"] == 0
    assert json.loads((lab.project / faults[0]).read_text())["KERASTUNER_ORACLE_IP"] == "127.0.0.1"
    lab.assert_no_processes()


@pytest.mark.thorough
def test_a_trials_score_does_not_depend_on_its_searcher(lab):
    scores = []
    for count, faults in ((1, []), (3, ["*:2:epoch:kill"])):
        lab.run("tune", "-n", count, lab.copy("search.py"), "RandomSearch", *faults)
        scores.append([trial["score"] for trial in whole_search(lab.project)])
        (lab.project / "results.jsonl").unlink()
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(("kind", "count"), [("GridSearch", 4), ("Hyperband", 15)])
def test_a_search_goes_on_after_its_chief_is_killed(lab, kind, count):
    command = lab.start("tune", "-n", 2, lab.copy("search.py"), kind, "*:1:epoch:hold")
    until((lab.project / "*:1:epoch:hold").exists)
    os.kill(lab.status("search-1")["workers"][0]["pid"], signal.SIGKILL)
    lab.finish(command)
    assert len(whole_search(lab.project)) == count


@pytest.mark.thorough
def test_trials_that_keep_failing_end_the_search_with_their_error(lab):
    source = """
        import keras_tuner
        class Tuner(keras_tuner.RandomSearch):
            def run_trial(self, trial):
                raise ValueError(f"no data for {trial.hyperparameters.Int('size', 1, 99) > 0}")
        Tuner(max_trials=20, directory="tuning").search()
        print("after")
    """
    output = lab.run("tune", "-n", 2, lab.write("fails.py", source), code=1)
    assert "consecutive failures" in output and "ValueError: no data for True" in output and "after" not in output


@pytest.mark.parametrize("faults", [thorough([]), ["rank1:2:epoch:kill"]], ids=["whole", "killed"])
def test_under_up_keras_tuner_gives_the_trials_of_plain_python(lab, plain, faults):
    lab.run("up", "-n", 2, lab.copy("search.py"), "RandomSearch", *faults)
    trials = whole_search(lab.project)
    assert [one["values"] for one in trials] == [one["values"] for one in plain]
    assert [one["score"] for one in trials] == pytest.approx([one["score"] for one in plain], rel=1e-5)
    assert lab.status()["restarts"] == len(faults)


OPTUNA = """
    import json, optuna, sys
    RANK, WORLD = (int(os.environ.get(f"TFLAUNCH_{name}", 0)) for name in ("RANK", "WORLD_SIZE"))
    def objective(trial):
        def report(epoch, logs):
            if (trial.number, epoch, RANK == WORLD - 1, os.environ.get("TFLAUNCH_ATTEMPT")) == (killed, 0, True, "0"):
                os.kill(os.getpid(), 9)
            trial.report(logs["loss"], epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(trial.suggest_float("rate", 1e-3, 0.1, log=True)), "mse")
        rows, callback = np.random.normal(size=(64, 3)), keras.callbacks.LambdaCallback(on_epoch_end=report)
        return model.fit(rows, rows.sum(1), epochs=3, verbose=0, callbacks=[callback]).history["loss"][-1]

    kind, killed = sys.argv[1], int(sys.argv[2])
    journal = lambda: optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.db"))
    study = optuna.create_study(
        storage=None if kind == "memory" else journal() if kind == "journal" else "sqlite:///study.db",
        study_name=None if kind == "unnamed" else "rates",
        sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=2),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=1),
        load_if_exists=kind == "continued",
    )
    study.enqueue_trial({"rate": 0.02})
    study.optimize(objective, n_trials=5)
    figures = [[one.state.value, one.params["rate"], one.value, *one.intermediate_values.values()] for one in study.trials]
    print("found", json.dumps([len(optuna.get_all_study_names(study._storage)), *sum(figures, [])]))
"""


@pytest.mark.parametrize(
    ("kind", "killed"),
    [
        ("sqlite", 3),
        *(
            thorough(*one)
            for one in [("sqlite", -1), ("memory", -1), ("memory", 3), ("unnamed", 3), ("journal", 3), ("continued", 8)]
        ),
    ],
)
def test_under_up_optuna_gives_the_trials_of_plain_python(lab, kind, killed):
    script, stored = lab.script(OPTUNA), lab.project / "study.db"
    if kind == "continued":
        lab.python(script, kind, killed)
    before = stored.read_bytes() if stored.exists() else b""
    alone = lab.python(script, kind, killed)
    stored.write_bytes(before)
    if kind == "journal":
        assert "Use `tflaunch tune`, or keep the study in SQLite" in lab.run(
            "up", "-n", 2, script, kind, killed, code=1
        )
    output = lab.run("up", "-n", 1 if kind == "journal" else 2, script, kind, killed)
    found = [json.loads(one.rpartition("found ")[2].splitlines()[0]) for one in (alone, output)]
    assert found[1] == pytest.approx(found[0], rel=1e-4) and " pruned." in alone
    assert lab.status()["restarts"] == (killed >= 0) and not warnings_in(output)
