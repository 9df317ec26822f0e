"""One run is one MLflow run, with what plain `python` puts in it. The store is a local SQLite file."""

import json
import sqlite3
from contextlib import closing

import pytest

from lab import until
from tracked import FAULTS, assert_alike, mlflow_runs, plain_run, printed, private_trackers

pytestmark = pytest.mark.usefixtures("offline")
thorough = pytest.mark.thorough


@pytest.fixture
def offline(lab, tmp_path):
    private_trackers(lab, tmp_path)


# An epoch has five steps.
AUTOLOG = """
    import mlflow, mlflow.keras
    keras.utils.set_random_seed(0)
    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("trial"))
    mlflow.keras.autolog(log_models=False)

    class Own(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            mlflow.log_metric("rate", 0.05)
        def on_train_batch_end(self, batch, logs):
            mlflow.log_metric("batch loss", logs["loss"])
            reach(f"step-{int(self.model.optimizer.iterations)}")

    with mlflow.start_run() as run:
        print("id", run.info.run_id, run.info.run_name)
        mlflow.log_params({"units": 6, "attempt": ATTEMPT})
        mlflow.log_metric("rows", len(X))
        model = net()
        model.fit(X, Y, batch_size=9, epochs=4, validation_data=(X, Y), callbacks=[Own()], verbose=0)
        mlflow.log_metric("validation_loss", model.evaluate(X, Y, verbose=0))
        mlflow.log_dict({"drawn": random.random()}, "drawn.json")
        print("drawn", mlflow.artifacts.load_dict(mlflow.get_artifact_uri("drawn.json"))["drawn"])
        reach("end")
"""


def test_autolog_and_own_calls_give_one_run_with_each_value_once(lab):
    script = lab.script(AUTOLOG, top=FAULTS)
    plain = plain_run(lab, script)
    output = lab.run(
        "up", "-n", 2, "--checkpoint-every", "7steps", script, env={"FAULTS": "kill:0:1:step-13", "SAVED": "7"}
    )
    assert [event["step"] for event in lab.events("resumed")] == [7]
    (ours,) = mlflow_runs(lab.project)
    assert_alike([ours], mlflow_runs(plain))
    assert ours["status"] == "FINISHED" and [step for step, _ in ours["metrics"]["loss"]] == [0, 1, 2, 3]
    assert "the parameter attempt has changed" in output and "different weights" not in output
    assert lab.status()["trackers"]["mlflow-0"] == ours["id"]
    assert printed(lab, "id") == [[f"{ours['id']} {ours['name']}"]] * 2
    drawn = json.loads(next(plain.glob("mlruns/**/drawn.json")).read_text())["drawn"]
    assert printed(lab, "drawn") == [[str(drawn)]] * 2
    lab.assert_no_processes()


@thorough
def test_a_stop_and_restarts_go_on_in_the_same_run(lab):
    script = lab.script(AUTOLOG, top=FAULTS)
    (plain,) = mlflow_runs(plain_run(lab, script))
    up = lab.start("up", "-n", 2, script, env={"FAULTS": "wait:0:0:step-8"})
    until((lab.project / "waiting").exists)
    lab.run("down")
    up.communicate()
    assert [run["status"] for run in mlflow_runs(lab.project)] == ["KILLED"]
    lab.run("restart", env={"FAULTS": "kill:1:0:end quit:2:*:end"}, code=1)
    assert_alike(mlflow_runs(lab.project), [{**plain, "status": "FAILED"}])

    lab.write(script, (lab.project / script).read_text().replace("epochs=4", "epochs=6"))
    lab.run("restart")
    (longer,) = mlflow_runs(lab.project)
    assert [step for step, _ in longer["metrics"]["loss"]] == list(range(6)) and len(longer["metrics"]["rows"]) == 1
    assert len(longer["metrics"]["batch loss"]) == 30 and len(longer["metrics"]["rate"]) == 6
    lab.write(script, (lab.project / script).read_text().replace('mlflow.create_experiment("trial")', '"1"'))
    lab.run("restart", "--fresh")
    assert [run["status"] for run in mlflow_runs(lab.project)] == ["FINISHED"] * 2


IMPLICIT = """
    import mlflow
    keras.utils.set_random_seed(0)
    model = net()

    def report(epoch, logs):
        if RANK == 0 or "guarded" not in sys.argv:
            mlflow.log_metric("loss", logs["loss"], step=epoch, synchronous=False)
            mlflow.log_metric("seconds", time.time() * ("timed" in sys.argv))
        reach(f"epoch-{epoch}")

    model.fit(X, Y, batch_size=9, epochs=4, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=report)], verbose=0)
"""


@thorough
@pytest.mark.parametrize("args", [["timed"], ["timed", "guarded"]], ids=" ".join)
def test_a_run_that_a_callback_begins_is_continued(lab, args):
    env = {"FAULTS": "kill:0:0:epoch-1 kill:1:1:epoch-2"}
    lab.run("up", "-n", 2, "--checkpoint-every", "epoch", lab.script(IMPLICIT, top=FAULTS), *args, env=env)
    (run,) = mlflow_runs(lab.project)
    assert lab.status()["restarts"] == 2 and run["status"] == "FINISHED"
    assert sorted(step for step, _ in run["metrics"]["loss"]) == [0, 1, 2, 3] and len(run["metrics"]["seconds"]) == 4


@thorough
@pytest.mark.parametrize("rank", ["0", "1", "*"])
def test_an_error_leaves_the_run_failed(lab, rank):
    script, env = lab.script(IMPLICIT, top=FAULTS), {"FAULTS": f"raise:0:{rank}:epoch-1"}
    output = lab.run("up", "-n", 2, "--max-restarts", 0, script, "guarded", env=env, code=1)
    (run,) = mlflow_runs(lab.project)
    assert run["status"] == "FAILED" and "a bug in the script" in output
    assert rank == "*" or [failure["rank"] for failure in lab.status()["failures"]] == [int(rank)]


NESTED = """
    import mlflow, mlflow.keras
    keras.utils.set_random_seed(0)
    with mlflow.start_run(run_name="search"):
        for trial in range(3):
            with mlflow.start_run(run_name=f"trial {trial}" if trial else None, nested=True):
                mlflow.log_param("trial", trial)
                hook = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: reach(f"{trial}-{epoch}"))
                model = net()
                model.fit(X, Y, batch_size=9, epochs=3, callbacks=[mlflow.keras.MlflowCallback(), hook], verbose=0)
            mlflow.log_metric("score", model.evaluate(X, Y, verbose=0))
    client = mlflow.MlflowClient()
    last = client.create_run("0", run_name="by the client").info.run_id
    client.log_metric(last, "trials", 3)
    client.set_terminated(last)
    reach("end")
"""


@thorough
def test_nested_runs_and_runs_in_a_row_are_each_one_run(lab):
    script = lab.script(NESTED, top=FAULTS)
    env = {"FAULTS": "kill:0:1:1-1 kill:1:0:2-2 kill:2:0:end"}
    lab.run("up", "-n", 3, "--checkpoint-every", "epoch", script, env=env)
    ours = mlflow_runs(lab.project)
    assert [run["parent"] for run in ours] == [None, 0, 0, 0, None] and lab.status()["restarts"] == 3
    assert_alike(ours, mlflow_runs(plain_run(lab, script)))


MODELS = """
    import mlflow, mlflow.keras
    keras.utils.set_random_seed(0)
    mlflow.keras.autolog(save_model_kwargs=None, log_model_signatures=False)
    with mlflow.start_run():
        model, hook = net(), keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: reach(f"epoch-{epoch}"))
        model.fit(X, Y, batch_size=9, epochs=3, callbacks=[hook], verbose=0)
        info = mlflow.keras.log_model(model, name="final", registered_model_name="net", pip_requirements=["keras"])
        for uri in (info.model_uri, "models:/net/1"):
            assert np.array_equal(mlflow.keras.load_model(uri).predict(X, verbose=0), model.predict(X, verbose=0))
        print("model", info.model_uri)
        reach("end")
"""


@thorough
def test_models_are_logged_once_and_load_on_every_worker(lab):
    script = lab.script(MODELS, top=FAULTS)
    lab.run("up", "-n", 2, "--checkpoint-every", "epoch", script, env={"FAULTS": "kill:0:1:epoch-1 kill:1:0:end"})
    (ours,) = mlflow_runs(lab.project)
    assert [name for name, _ in ours["models"]] == ["final", "model"] and ours["versions"] == [("net", 1)]
    assert_alike([ours], mlflow_runs(plain_run(lab, script)))
    first, second = printed(lab, "model ")
    assert first == second and len(first) == 1


@thorough
def test_the_autolog_of_tensorflow_gives_each_epoch_once(lab):
    source = """
        import mlflow
        keras.utils.set_random_seed(0)
        mlflow.tensorflow.autolog(log_models=False, checkpoint=False)
        hook = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: reach(f"epoch-{epoch}"))
        net().fit(X, Y, batch_size=9, epochs=4, callbacks=[hook], verbose=0)
    """
    script = lab.script(source, top=FAULTS)
    lab.run("up", "-n", 2, "--checkpoint-every", "10steps", script, env={"FAULTS": "kill:0:1:epoch-3"})
    (ours,), (plain,) = mlflow_runs(lab.project), mlflow_runs(plain_run(lab, script))
    for part in ("status", "params", "metrics"):
        assert_alike(ours[part], plain[part], part)


@thorough
def test_a_run_that_is_opened_by_its_id_keeps_what_it_had(lab):
    before = "import mlflow; mlflow.set_experiment('old'); mlflow.log_metric('seconds', 0.0); mlflow.end_run()"
    lab.python("-c", before)
    (old,) = mlflow_runs(lab.project)
    env = {"MLFLOW_RUN_ID": old["id"], "MLFLOW_EXPERIMENT_NAME": "old", "FAULTS": "kill:0:0:epoch-2"}
    lab.run("up", "-n", 2, "--checkpoint-every", "epoch", lab.script(IMPLICIT, top=FAULTS), "timed", env=env)
    (run,) = mlflow_runs(lab.project)
    assert run["id"] == old["id"] and len(run["metrics"]["seconds"]) == 5 and len(run["metrics"]["loss"]) == 4


@thorough
def test_reading_a_store_that_is_not_there_is_explained_and_makes_none(lab):
    source = (
        "import mlflow\nif os.environ['TFLAUNCH_RANK'] == '1':\n    mlflow.MlflowClient().get_registered_model('old')"
    )
    output = lab.run("up", "-n", 2, "--max-restarts", 0, lab.write("script.py", "import os\n" + source), code=1)
    assert "The other workers read it, if their host has it" in lab.status()["failures"][0]["message"], output
    assert not (lab.project / "mlflow.db").exists()


EARLIER = """
    import mlflow, mlflow.keras
    keras.utils.set_random_seed(0)
    mlflow.set_experiment("other")
    mlflow.set_experiment("trial")
    with mlflow.start_run(run_name="earlier"):
        mlflow.log_param("stage", "first")
        mlflow.log_metric("score", 0.5)
        mlflow.log_dict({"rate": 0.1}, "notes/first.json")
        mlflow.keras.log_model(net(), name="model", registered_model_name="net", pip_requirements=["keras"])
    mlflow.MlflowClient().set_registered_model_alias("net", "best", 1)
"""

LATER = """
    import mlflow, mlflow.keras
    keras.utils.set_random_seed(1)
    client, experiment = mlflow.MlflowClient(), mlflow.set_experiment("trial").experiment_id
    (old,) = mlflow.search_runs([experiment]).run_id
    print("seen", experiment, mlflow.get_experiment_by_name("none"), mlflow.get_run(old).data.params)
    print("seen", [one.value for one in client.get_metric_history(old, "score")])
    print("seen", open(mlflow.artifacts.download_artifacts(f"runs:/{old}/notes/first.json")).read().split())
    for uri in ("models:/net/1", f"runs:/{old}/model", "models:/net@best", "models:/net/latest"):
        model = mlflow.keras.load_model(uri)
        print("seen", model.get_weights()[0].sum())

    while RANK == 1 and not os.path.exists("ahead"):
        time.sleep(0.02)
    print("seen", len(mlflow.search_runs(filter_string="params.stage = 'second'")))
    with mlflow.start_run(run_name="later"):
        mlflow.log_param("stage", "second")
        if RANK == 0:
            os.system("touch ahead")
        model.fit(X, Y, batch_size=9, verbose=0)
        info = mlflow.keras.log_model(model, name="model", registered_model_name="net", pip_requirements=["keras"])
    client.set_model_version_tag("net", 1, "writer", RANK)
    client.set_registered_model_alias("net", "best", info.registered_model_version)
    tuned = mlflow.keras.load_model("models:/net@best")
    print("seen", info.registered_model_version, np.array_equal(tuned.get_weights()[0], model.get_weights()[0]))

    client.log_text(old, "", f"notes/rank-{RANK}.txt")
    with mlflow.start_run(run_id=old) as again:
        mlflow.log_param(f"rank {RANK}", 1)
        print("seen", again.data.params["stage"], mlflow.artifacts.load_dict(f"runs:/{old}/notes/first.json"))
        assert {"notes/first.json", f"notes/rank-{RANK}.txt"} <= {one.path for one in client.list_artifacts(old, "notes")}
    if RANK == 1:
        from tflaunch.worker.patches.trackers import siblings
        siblings.PATIENCE = 0
        print("alone", *mlflow.search_runs()["tags.mlflow.runName"], *sorted(one.version for one in client.search_model_versions()))
"""


@thorough
def test_every_worker_reads_what_an_earlier_run_logged(lab):
    lab.python(lab.script(EARLIER))
    output = lab.run("up", "-n", 2, "--max-restarts", 0, lab.script(LATER, top=FAULTS))
    chiefs, others = printed(lab, "seen")
    assert chiefs == others and len(set(chiefs[3:7])) == 1
    assert chiefs[:2] == ["2 None {'stage': 'first'}", "[0.5]"] and chiefs[7:] == ["0", "2 True", "first {'rate': 0.1}"]
    assert printed(lab, "alone") == [[], ["later earlier 1 2"]]
    assert output.count("could not get the chief's answer") == 2

    earlier, later = mlflow_runs(lab.project)
    assert earlier["params"] == {"stage": "first", "rank 0": "1"} and earlier["artifacts"] == [
        "first.json",
        "rank-0.txt",
    ]
    assert later["versions"] == [("net", 2)] and len(later["models"]) == 1
    with closing(sqlite3.connect(lab.project / "mlflow.db")) as store:
        assert store.execute("select value from model_version_tags where key = 'writer'").fetchall() == [("0",)]


@thorough
@pytest.mark.parametrize("uri", ["sqlite:///my store #1.db", "mlruns"])
def test_verify_reads_an_earlier_run_and_leaves_the_store_as_it_is(lab, uri):
    lab.env.update(MLFLOW_TRACKING_URI=uri, MLFLOW_ALLOW_FILE_STORE="true")
    lab.python(lab.script(EARLIER))
    source = """
        import mlflow, mlflow.keras
        keras.utils.set_random_seed(1)
        mlflow.set_experiment("trial")
        with mlflow.start_run(run_name="later"):
            mlflow.keras.load_model("models:/net@best").fit(X, Y, batch_size=9, epochs=2, verbose=0)
        assert list(mlflow.search_runs()["tags.mlflow.runName"]) == ["later", "earlier"]
    """
    script = lab.script(source)

    def files():
        return {path: path.read_bytes() for path in lab.project.rglob("*") if path.is_file() and path.suffix != ".pyc"}

    before = files()
    lab.run("verify", script)
    assert files() == before


@thorough
def test_a_kill_while_the_store_is_made_leaves_it_usable(lab):
    source = """
        import alembic.op, mlflow
        add_column = alembic.op.add_column
        alembic.op.add_column = lambda *args, **kwargs: (add_column(*args, **kwargs), reach("midway"))[0]
        mlflow.log_metric("done", 1)
    """
    lab.run(
        "up",
        "-n",
        2,
        lab.write("script.py", FAULTS + source.replace("\n        ", "\n")),
        env={"FAULTS": "kill:0:0:midway"},
    )
    assert lab.status()["restarts"] == 1 and [run["status"] for run in mlflow_runs(lab.project)] == ["FINISHED"]
    with closing(sqlite3.connect(lab.project / "mlflow.db")) as store:
        assert store.execute("pragma integrity_check").fetchall() == [("ok",)]
    assert sorted(path.name for path in lab.project.iterdir()) == ["mlflow.db", "script.py"]


@thorough
def test_verify_records_nothing(lab):
    lab.run("verify", lab.script(AUTOLOG, top=FAULTS))
    assert not list(lab.project.glob("ml*"))
