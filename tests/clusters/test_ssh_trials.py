"""Sweeps and searches over real sshd hosts with private disks."""

import json
import sys
from collections import Counter

import pytest

from lab import largest_gap, until
from searches import whole_search

POINT = """
    import os, socket, sys, time
    import keras, numpy as np

    def hold(epoch, logs):
        if epoch == 2 and socket.gethostname() == "h2" and os.environ.get("HOLD"):
            time.sleep(600)

    x = np.random.normal(size=(64, 4)).astype("float32")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(6, "tanh"), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(float(sys.argv[2])), "mse")
    model.fit(x, x.sum(1), int(sys.argv[4]), 4, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=hold)])
    np.savez("weights.npz", *model.get_weights())
"""


def test_a_sweep_uses_all_hosts_and_survives_the_loss_of_one(lab, hosts):
    grid = ["--seed", 7, "--checkpoint-every", "epoch", "--best", "loss:min"]
    grid += ["--arg-grid", "rate=0.001,0.01,0.1", "--arg-grid", "batch=8,16,32", lab.write("point.py", POINT)]
    lab.write("hosts.yaml", json.dumps(hosts.spec("h1", "h2", "h3", setup='echo ran >> "$HOME/setups"')))
    sweep = lab.start("sweep", "--name", "many", "-c", "hosts.yaml", "--parallel", 3, "--env", "HOLD=1", *grid)
    until(lambda: list(lab.home.glob("runs/many.2/checkpoints/step-000000008-*")) or sweep.poll() is not None)
    hosts.destroy("h2")
    output = lab.finish(sweep)
    lab.run("sweep", "--name", "single", *grid)

    many, single = (json.loads((lab.home / f"sweeps/{name}/results.json").read_text()) for name in ("many", "single"))
    assert {host for point in many["points"] for host in point["hosts"]} == {"h1", "h3"}
    assert "many.2 goes on elsewhere, without h2" in output and lab.status("many.2")["resumed_from"] == 8
    assert many["best"][-1] == single["best"][-1]
    for number in range(1, 10):
        assert (
            largest_gap(*(lab.home / f"runs/{name}.{number}/outputs/weights.npz" for name in ("many", "single"))) < 1e-6
        )
    assert [(hosts.disk(name) / "setups").read_text() for name in ("h1", "h3")] == ["ran\n"] * 2
    assert output.count(": sending ") == 3
    until(lambda: not any(map(hosts.strays, hosts.names)), 30)
    lab.assert_no_processes()


@pytest.mark.thorough
def test_a_host_that_is_down_is_left_out_until_it_is_back(light, hosts, tmp_path):
    source = """
        import os, socket, sys, time
        open(f"{sys.argv[1]}/on-{socket.gethostname()}", "w").close()
        while not os.path.exists(f"{sys.argv[1]}/go"):
            time.sleep(0.02)
    """
    light.write("cluster.yaml", json.dumps(hosts.spec("h1", "h2", {"host": "h3", "spare": True})))
    hosts.crash("h2")
    hosts.crash("h3")
    sweep = light.start("sweep", "--parallel", 2, "--env-grid", "A=1,2,3,4", light.write("waits.py", source), tmp_path)
    until(lambda: "h2 cannot be used: nothing accepts ssh there" in sweep.stdout.readline())
    hosts.start("h2")
    until(lambda: "h2 is back" in sweep.stdout.readline())
    (tmp_path / "go").touch()
    light.finish(sweep)
    assert sorted(path.name for path in tmp_path.glob("on-*")) == ["on-h1", "on-h2"]


@pytest.mark.parametrize(
    "fault",
    [
        "none",
        pytest.param("destroyed", marks=pytest.mark.thorough),
        pytest.param("cut off", marks=pytest.mark.thorough),
    ],
)
def test_the_chief_of_a_search_finds_the_files_of_all_hosts(lab, hosts, tmp_path, fault):
    lab.write(
        "cluster.yaml", json.dumps(hosts.spec("h1", "h2", "h3", ports="21000-21010", env={"GATES": str(tmp_path)}))
    )
    holds = [f"*:{trial}:epoch:hold" for trial in range(3)]
    command = lab.start("tune", "-n", 3, lab.copy("search.py"), "Hyperband", *holds)
    until(lambda: all((tmp_path / hold).exists() for hold in holds) or command.poll() is not None)
    seen = [json.loads((tmp_path / hold).read_text()) for hold in holds]
    assert sorted(one["host"] for one in seen) == ["h1", "h2", "h3"]
    assert {one["KERASTUNER_ORACLE_IP"] for one in seen} == {hosts.address("h1")}
    oracle = int(seen[0]["KERASTUNER_ORACLE_PORT"])
    for port in (oracle, oracle - 1):
        assert lab.reaches(hosts.inside("h2"), hosts.address("h1"), port)
        assert not lab.reaches(hosts.inside("h4"), hosts.address("h1"), port)
    if fault == "destroyed":
        hosts.destroy("h3")
    elif fault == "cut off":
        hosts.connect("h3", False)
    (tmp_path / "go").touch()
    lab.finish(command)

    outputs = lab.home / "runs/search-1/outputs"
    trials = whole_search(outputs)
    assert len(trials) == 15 and sum("tuner/trial_id" in trial["values"] for trial in trials) == 5
    assert {trial["host"] for trial in trials} == {"h1", "h2", "h3"} - ({"h3"} if fault != "none" else set())
    assert Counter((outputs / "trials.log").read_text().split()) == Counter(trial["id"] for trial in trials)
    until(lambda: not any(map(hosts.strays, hosts.names)), 60)


def test_sqlite_across_hosts_is_refused_with_the_fix(light, hosts):
    light.write("cluster.yaml", json.dumps(hosts.spec("h1", "h2")))
    source = "import optuna\noptuna.create_study(storage='sqlite:///study.db').optimize(lambda trial: 0, n_trials=2)"
    output = light.run("tune", "-n", 2, light.write("study.py", source), code=1)
    assert "SQLite, which searchers on several hosts cannot share" in output and "postgresql://" in output


@pytest.mark.thorough
def test_a_stopped_search_goes_on_from_its_own_state_and_not_from_the_projects(lab, hosts, tmp_path):
    lab.python(lab.copy("search.py"), "RandomSearch")
    for name in ("results.jsonl", "trials.log"):
        (lab.project / name).unlink()
    lab.write("cluster.yaml", json.dumps(hosts.spec("h1", "h2", env={"GATES": str(tmp_path)})))
    command = lab.start("tune", "-n", 2, "search.py", "RandomSearch", "*:1:epoch:hold")
    until((tmp_path / "*:1:epoch:hold").exists)
    lab.run("down")
    lab.finish(command, 130)
    lab.run("restart")
    assert {trial["host"] for trial in whole_search(lab.home / "runs/search-1/outputs")} <= {"h1", "h2"}


@pytest.mark.thorough
@pytest.mark.parametrize("is_chief_lost", [False, True])
def test_searchers_on_several_hosts_share_a_storage_server(light, hosts, tmp_path, is_chief_lost):
    serve = "import optuna; optuna.storages.run_grpc_proxy_server(optuna.storages.InMemoryStorage(), host='198.18.0.1', port=13000)"
    light.start("-c", serve, program=sys.executable)
    until(lambda: light.reaches(hosts.controller, "198.18.0.1", 13000))
    source = """
        import optuna, os, socket, sys, time
        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            open(f"{sys.argv[1]}/on-{socket.gethostname()}", "w").close()
            while not os.path.exists(f"{sys.argv[1]}/go"):
                time.sleep(0.02)
            open(f"trial-{trial.number}", "w").write(repr(x))
            return x
        study = optuna.create_study(storage=optuna.storages.GrpcStorageProxy(host="198.18.0.1", port=13000), study_name="s")
        study.optimize(objective, n_trials=5)
        assert [one.value for one in study.trials] == [float(open(f"trial-{number}").read()) for number in range(5)]
        print("found", len({one.value for one in study.trials}))
    """
    light.write("cluster.yaml", json.dumps(hosts.spec("h1", "h2", "h3")))
    command = light.start("tune", "-n", 3, light.write("study.py", source), tmp_path)
    until(lambda: len(list(tmp_path.glob("on-*"))) == 3 or command.poll() is not None)
    if is_chief_lost:
        hosts.destroy("h1")
        until(lambda: light.status("study-1")["attempt"] == 1)
    (tmp_path / "go").touch()
    assert "found 5" in light.finish(command)
