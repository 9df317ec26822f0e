"""KerasTuner under `tune`, and both tuners under `up`."""

import json
import os
import signal

import pytest

from lab import made_once, thorough, until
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
@pytest.mark.parametrize(("kind", "count"), [("GridSearch", 4), ("Hyperband", 6)])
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


@pytest.mark.thorough
@pytest.mark.parametrize("storage", [None, "sqlite:///study.db"])
@pytest.mark.parametrize("killed_at", [None, 2])
def test_under_up_optuna_gives_the_trials_of_plain_python(lab, storage, killed_at):
    source = f"""
        import optuna
        def objective(trial):
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(trial.suggest_float("rate", 1e-3, 0.1, log=True)), "mse")
            rows = np.random.normal(size=(64, 3))
            loss = model.fit(rows, rows.sum(1), epochs=2, verbose=0).history["loss"][-1]
            if (trial.number, os.environ.get("TFLAUNCH_RANK"), os.environ.get("TFLAUNCH_ATTEMPT")) == ({killed_at}, "1", "0"):
                os.kill(os.getpid(), 9)
            return loss
        sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=2)
        study = optuna.create_study(storage={storage!r}, study_name="rates", sampler=sampler, load_if_exists=True)
        study.optimize(objective, n_trials=4)
        assert all(one.state.name == "COMPLETE" for one in study.trials), study.trials
        print("found", [value for one in study.trials for value in (one.params["rate"], one.value)])
    """
    script = lab.script(source)
    alone = lab.python(script)
    (lab.project / "study.db").unlink(missing_ok=True)
    found = [json.loads(one.rpartition("found ")[2].splitlines()[0]) for one in (alone, lab.run("up", "-n", 2, script))]
    assert found[1] == pytest.approx(found[0], rel=1e-4) and len(found[0]) == 8
