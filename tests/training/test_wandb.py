"""One run is one W&B run in one offline folder, with what plain `python` puts in it."""

import textwrap

import pytest

from lab import until
from tracked import FAULTS, assert_alike, plain_run, printed, private_trackers, wandb_runs

pytestmark = pytest.mark.usefixtures("offline")
thorough = pytest.mark.thorough


@pytest.fixture
def offline(lab, tmp_path):
    private_trackers(lab, tmp_path)


# An epoch has five steps.
CALLBACK = """
    import wandb
    from wandb.integration.keras import WandbMetricsLogger
    keras.utils.set_random_seed(0)
    run = wandb.init(project="trial", config={"epochs": 4})
    wandb.config.rows = len(X)
    print("run", run.id, run.dir, dict(wandb.config))
    run.define_metric("batch loss", summary="min")
    wandb.log({"rows": len(X), "note": wandb.Html("<b>begun</b>")})

    class Own(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            wandb.log({"rate": 0.05}, commit=False)
        def on_train_batch_end(self, batch, logs):
            wandb.log({"batch loss": logs["loss"], "sizes": {"batch": 9}})
            wandb.log({"after": batch}, commit=False)
            if self.model.optimizer.iterations == 2:
                run.summary["early"] = logs["loss"]
            reach(f"step-{int(self.model.optimizer.iterations)}")

    model = net()
    model.fit(X, Y, batch_size=9, epochs=wandb.config.epochs, callbacks=[Own(), WandbMetricsLogger()], verbose=0)
    wandb.log({"score": model.evaluate(X, Y, verbose=0)})
    with open(os.path.join(run.dir, "notes.txt"), "w") as notes:
        notes.write("done")
    reach("end")
    run.finish()
"""


def test_the_callback_and_own_calls_give_one_folder_with_each_row_once(lab):
    script = lab.script(CALLBACK, top=FAULTS)
    plain = plain_run(lab, script)
    faults = {"FAULTS": "kill:0:1:step-13 raise:1:0:step-12", "SAVED": "7"}  # the error closes a row that is open
    lab.run("up", "-n", 2, "--checkpoint-every", "7steps", script, env=faults)
    assert [event["step"] for event in lab.events("resumed")] == [7, 7]
    (ours,) = wandb_runs(lab.project)
    assert_alike([ours], wandb_runs(plain))
    assert ours["exit"] == 0 and [row["epoch/epoch"] for row in ours["rows"] if "epoch/epoch" in row] == [0, 1, 2, 3]
    assert lab.status()["trackers"]["wandb-0"] == ours["id"]
    (files,) = lab.project.glob("wandb/offline-run-*/files")
    assert printed(lab, "run ") == [[f"{ours['id']} {files} {{'epochs': 4, 'rows': 45}}"]] * 2
    lab.assert_no_processes()


def stop_while_waiting(lab, *args, env):
    up = lab.start(*args, env=env)
    until((lab.project / "waiting").exists)
    lab.run("down")
    up.communicate()
    (lab.project / "waiting").unlink()


@thorough
def test_a_stop_and_restarts_go_on_in_the_same_run(lab):
    script = lab.script(CALLBACK, top=FAULTS)
    stop_while_waiting(lab, "up", "-n", 2, script, env={"FAULTS": "wait:0:0:step-8"})
    assert [run["exit"] for run in wandb_runs(lab.project)] == [255]
    lab.run("restart", env={"FAULTS": "kill:1:0:end quit:2:*:end"}, code=1)
    (plain,) = wandb_runs(plain_run(lab, script))
    assert_alike(wandb_runs(lab.project), [{**plain, "exit": 1}])

    lab.write(script, (lab.project / script).read_text().replace('"epochs": 4', '"epochs": 6'))
    lab.run("restart")
    (longer,) = wandb_runs(lab.project)
    assert [row["epoch/epoch"] for row in longer["rows"] if "epoch/epoch" in row] == list(range(6))
    assert [sum(key in row for row in longer["rows"]) for key in ("rows", "batch loss", "score")] == [1, 30, 2]
    assert longer["exit"] == 0
    lab.run("restart", "--fresh")
    assert len({run["id"] for run in wandb_runs(lab.project)}) == 2


BY_EPOCH = """
    import wandb
    keras.utils.set_random_seed(0)
    is_logging = RANK == 0 or "guarded" not in sys.argv
    if is_logging:
        wandb.init(project="trial")

    class Own(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            self.epoch = epoch
            reach(f"epoch-{epoch}")
        def on_train_batch_end(self, batch, logs):
            if is_logging and batch == 0:
                wandb.log({"first loss": logs["loss"]}, step=self.epoch)
            reach(f"step-{int(self.model.optimizer.iterations)}")
        def on_epoch_end(self, epoch, logs):
            if is_logging:
                wandb.log(logs, step=epoch)

    reach("begun")
    net().fit(X, Y, batch_size=9, epochs=4, callbacks=[Own()], verbose=0)
"""


@thorough
@pytest.mark.parametrize("args", [[], ["guarded"]], ids=" ".join)
def test_a_row_that_is_open_at_a_kill_or_a_stop_is_completed(lab, args):
    script, env = lab.script(BY_EPOCH, top=FAULTS), {"FAULTS": "kill:0:0:step-6 wait:1:0:step-12"}
    stop_while_waiting(lab, "up", "-n", 2, "--checkpoint-every", "epoch", script, *args, env=env)
    lab.run("restart", env={"FAULTS": "kill:2:0:begun"})
    (ours,) = wandb_runs(lab.project)
    assert len(lab.events("attempt")) == 4 and [len(row) for row in ours["rows"]] == [3] * 4
    assert_alike([ours], wandb_runs(plain_run(lab, script)))


@thorough
@pytest.mark.parametrize("rank", ["0", "1", "*"])
def test_an_error_leaves_the_run_failed(lab, rank):
    script, env = lab.script(BY_EPOCH, top=FAULTS), {"FAULTS": f"raise:0:{rank}:epoch-2"}
    output = lab.run("up", "-n", 2, "--max-restarts", 0, script, env=env, code=1)
    (run,) = wandb_runs(lab.project)
    assert run["exit"] == 1 and len(run["rows"]) == 2 and "a bug in the script" in output
    assert rank == "*" or [failure["rank"] for failure in lab.status()["failures"]] == [int(rank)]


FOLDS = """
    import wandb
    from wandb.integration.keras import WandbMetricsLogger, WandbModelCheckpoint
    keras.utils.set_random_seed(0)
    wandb.login()
    for fold in range(3):
        with wandb.init(project="trial", name=f"fold {fold}", config={"fold": fold}) as run:
            hook = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: reach(f"{fold}-{epoch}"))
            callbacks = [WandbMetricsLogger(log_freq=2), WandbModelCheckpoint(f"{fold}-{{epoch}}.keras"), hook]
            net().fit(X, Y, batch_size=9, epochs=3, callbacks=callbacks, verbose=0)
            run.summary["fold"] = wandb.config.fold
        assert wandb.run is None
"""


@thorough
def test_runs_in_a_row_are_each_one_run(lab):
    script = lab.script(FOLDS, top=FAULTS)
    lab.run("up", "-n", 3, "--checkpoint-every", "epoch", script, env={"FAULTS": "kill:0:1:1-1 kill:1:0:2-2"})
    ours = wandb_runs(lab.project)
    assert [len(run["artifacts"]) for run in ours] == [3] * 3 and lab.status()["restarts"] == 2
    assert_alike(ours, wandb_runs(plain_run(lab, script)))


def without_training(lab, source):
    return lab.write("script.py", FAULTS + "import wandb\n" + textwrap.dedent(source))


@thorough
@pytest.mark.parametrize("given", ["name=time.strftime('job %Y-%m-%d %H:%M:%S')", "id=os.urandom(4).hex() + 'x'"])
def test_a_name_or_an_id_that_changes_makes_no_second_run(lab, given):
    script = without_training(lab, f"wandb.init({given})\nreach('begun')\nwandb.log({{'done': 1}})")
    lab.run("up", "-n", 2, script, env={"FAULTS": "kill:0:1:begun"})
    (run,) = wandb_runs(lab.project)
    assert run["rows"] == [{"_step": 0, "done": 1}] and lab.status()["restarts"] == 1


@thorough
def test_a_long_history_is_carried_over_a_torn_file(lab):
    source = """
        run = wandb.init()
        for step in range(3000):
            wandb.log({"step": step, "text": "x" * (40_000 if step == 7 else 20)})
            if step == 2000 and os.environ["TFLAUNCH_ATTEMPT"] + os.environ["TFLAUNCH_RANK"] == "00":
                while os.path.getsize(run.settings.sync_file) < 200_000:
                    time.sleep(0.02)
                with open(run.settings.sync_file, "rb") as file:
                    start = file.read(150_001)
                os.unlink(run.settings.sync_file)
                with open(run.settings.sync_file, "wb") as file:
                    file.write(start)
                reach("torn")
    """
    lab.run("up", "-n", 1, without_training(lab, source), env={"FAULTS": "kill:0:0:torn"})
    (run,) = wandb_runs(lab.project)
    assert [(row["_step"], row["step"]) for row in run["rows"]] == [(step, step) for step in range(3000)]
    assert len(run["rows"][7]["text"]) == 40_000 and lab.status()["restarts"] == 1


@thorough
def test_a_folder_that_has_been_synced_is_left_as_it_is(lab):
    script = without_training(lab, "wandb.init()\nwandb.log({'done': 1})\nreach('end')")
    lab.run("up", "-n", 2, script, env={"FAULTS": "quit:0:*:end"}, code=1)
    (file,) = lab.project.glob("wandb/offline-run-*/*.wandb")
    before = file.read_bytes()
    (mark := file.with_suffix(".wandb.synced")).touch()
    lab.run("restart")
    mark.unlink()
    first, second = wandb_runs(lab.project)
    assert file.read_bytes() == before and first["id"] == second["id"]


@thorough
def test_a_sweeps_settings_hold_on_every_worker(lab):
    lab.write("sweep.yaml", "wandb_version: 1\nrate:\n  value: 0.5\n")
    source = "assert wandb.init(config={'rate': 0.1}) is wandb.init()\nwandb.config.update({'rate': 0.2})\nprint('rate', wandb.config.rate)"
    lab.run(
        "up", "-n", 2, without_training(lab, source), env={"WANDB_SWEEP_PARAM_PATH": str(lab.project / "sweep.yaml")}
    )
    assert printed(lab, "rate") == [["0.5"]] * 2


@thorough
def test_a_used_artifact_is_read_through_the_public_api(lab):
    """The API needs a server, so the script has one of its own."""
    source = """
        from unittest import mock
        run = wandb.init(project="trial", entity="team")
        if os.environ["TFLAUNCH_RANK"] == "1":
            (model := wandb.Artifact("model", "model")).add_file("only-the-chief-has-it")
            run.log_artifact(model)
            model.wait()
            wandb.Api = api = mock.Mock()
            found = api.return_value.artifact.return_value
            found.download.return_value = "folder"
            used = wandb.use_artifact("data:v0", type="dataset")
            assert run.use_artifact(model) is model and not api.called
            used.save()
            assert used.download() == "folder" and used.name is found.name and not found.save.called
            print("asked", api.call_args_list, api.return_value.artifact.call_args_list)
            os.makedirs("folder/weights")
            assert run.use_model("net:v1") == "folder/weights"
    """
    lab.run("up", "-n", 2, "--max-restarts", 0, without_training(lab, source))
    assert printed(lab, "asked") == [
        [],
        ["[call({'entity': 'team', 'project': 'trial'})] [call('data:v0', 'dataset')]"],
    ]


@thorough
def test_verify_records_nothing(lab):
    lab.run("verify", lab.script(CALLBACK, top=FAULTS))
    assert not (lab.project / "wandb").exists()
