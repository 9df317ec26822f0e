"""Scripts that train leave the files that plain `python` leaves, whichever library writes them."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import yaml

from file_scripts import assert_as_plain_python
from lab import thorough, weights


@pytest.mark.parametrize(("workers", "seeds"), [(2, range(3)), thorough(3, range(3, 9))])
def test_random_changes_around_a_fit(lab, workers, seeds):
    assert_as_plain_python(lab, workers, seeds, 45, trains=True)


OUTPUTS = """
    import datetime, json, logging, shutil, sys, hydra
    from pathlib import Path
    from hydra.core.hydra_config import HydraConfig

    @hydra.main(version_base=None)
    def main(config):
        out = Path(HydraConfig.get().runtime.output_dir)
        own = Path("runs", datetime.datetime.now().strftime("%Y%m%d-%H%M%S"))
        own.mkdir(parents=True)
        print("writing to", own)
        shutil.rmtree("samples", ignore_errors=True)
        os.mkdir("samples")
        table = open(own / "table.csv", "w")
        table.write("epoch\\n")
        Path("rows.csv").write_text("epoch\\n")
        log = logging.getLogger("mine")

        def note(epoch, logs):
            log.info("epoch %d", epoch)
            table.write(f"{epoch}\\n")
            with open("rows.csv", "a") as file:
                file.write(f"{epoch}\\n")
            Path(f"samples/{epoch}.txt").write_text("a sample")

        data = tf.data.Dataset.from_tensor_slices((X, Y)).cache(config.cache).batch(9)
        best = keras.callbacks.ModelCheckpoint(out / "best.keras", monitor="loss", save_best_only=True)
        keras.utils.set_random_seed(0)
        model = net()
        model.fit(data, epochs=4, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=note), best, KillAt(2, 12)])
        if os.path.exists("model.keras"):
            os.replace("model.keras", "previous.keras")
        model.save("model.keras")
        keras.models.load_model(out / "best.keras")
        log.info("the end")
        open("results.csv", "a").write(f"{own}\\n")

    main()
"""
UP = ("up", "--checkpoint-every", "epoch", "--max-restarts", 2)


def assert_one_of_each(folder, output):
    (of_hydra,), (own,) = list(folder.glob("outputs/*/*")), list(folder.glob("runs/*"))
    lines = (of_hydra / "script.log").read_text().splitlines()
    assert [line.partition(" - ")[2] for line in lines] == [*(f"epoch {epoch}" for epoch in range(4)), "the end"]
    assert (own / "table.csv").read_text() == (folder / "rows.csv").read_text() == "epoch\n0\n1\n2\n3\n"
    assert len(list(folder.glob("samples/*"))) == 4 and (of_hydra / "best.keras").exists()
    assert (folder / "results.csv").read_text() == f"runs/{own.name}\n"
    assert set(re.findall(r"writing to (\S+)", output)) == {f"runs/{own.name}"}
    assert (folder / "previous.keras").read_text() == "the user's" and weights(folder / "model.keras")
    assert sorted(path.name for path in folder.glob("cache*")) == ["cache.data-00000-of-00001", "cache.index"]


def test_two_kills_leave_one_folder_with_the_whole_log(lab):
    lab.write("model.keras", "the user's")
    output = lab.run(*UP, "-n", 2, lab.script(OUTPUTS), "+cache=cache")
    assert len(lab.events("failure")) == 2
    assert_one_of_each(lab.project, output)
    assert all(os.path.exists(event["path"]) for event in lab.events("file"))


@pytest.mark.thorough
def test_the_same_on_ssh_hosts(lab, hosts):
    lab.write("model.keras", "the user's")
    shutil.copytree(Path(yaml.__file__).parent, lab.project / "yaml")  # for Hydra, as the hosts lack it
    lab.write("cluster.yaml", json.dumps(hosts.spec({"host": "h1", "workers": 2}, "h2")))
    output = lab.run(*UP, lab.script(OUTPUTS), "+cache=cache")
    assert len(lab.events("failure")) == 2
    assert_one_of_each(lab.folder() / "outputs", output)


@pytest.mark.thorough
def test_folds_with_a_folder_each_keep_their_logs(lab):
    source = """
        import datetime
        killer = KillAt(17)
        for fold in range(2):
            os.makedirs(out := datetime.datetime.now().strftime("runs/%H%M%S-%f"))
            with open(f"{out}/log", "a") as log:
                note = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: print(fold, epoch, file=log))
                net().fit(X, Y, 9, epochs=2, verbose=0, callbacks=[note, keras.callbacks.CSVLogger(f"{out}/csv"), killer])
    """
    lab.run(*UP, "-n", 2, lab.script(source))
    folders = sorted(path for path in (lab.project / "runs").iterdir() if not path.is_symlink())
    assert [(path / "log").read_text() for path in folders] == ["0 0\n0 1\n", "1 0\n1 1\n"] and lab.events("failure")


@pytest.mark.parametrize("workers", [2, thorough(1)])
def test_first_lines_that_run_again_in_a_new_interpreter_change_nothing_twice(lab, workers):
    top = """
        import os
        print("first lines")
        os.mkdir("out")
        open("out/rows", "a").write("a row\\n")
        log = open("out/log", "a")
        os.environ["TF_" + "ENABLE_ONEDNN_OPTS"] = str(int(os.path.isdir("nowhere")))
    """
    lab.run("up", "-n", workers, "--max-restarts", 0, lab.script("log.write('a line'); log.close()", top=top))
    assert lab.run("logs", "--rank", 0).count("first lines") == 2
    assert [(lab.project / "out" / name).read_text() for name in ("rows", "log")] == ["a row\n", "a line"]


@pytest.mark.thorough
def test_keras_fetches_a_data_set_once_and_shards_do_not_share_a_cache(lab):
    source = """
        import logging, sys
        logging.basicConfig(filename="train.log", level="INFO", format="%(message)s")
        sys.addaudithook(lambda event, _: event == "urllib.Request" and print("a request"))
        folder = keras.utils.get_file(origin=f"file://{os.getcwd()}/rows.tar", extract=True, cache_dir=".")
        assert tf.io.read_file(f"{folder}/basics.py").numpy() == open("basics.py", "rb").read()
        data = tf.data.Dataset.from_tensor_slices((X[:40], Y[:40])).cache("cache").batch(8)
        net().fit(data, epochs=2, verbose=0)
        assert sum(len(x) for x, _ in data) == 40
        logging.info("the end")
    """
    script = lab.script(source)
    shutil.make_archive(str(lab.project / "rows"), "tar", lab.project, "basics.py")
    lab.run("up", "-n", 2, "--max-restarts", 0, "--input", "shard", script)
    assert lab.run("logs").count("a request") == 1
    assert (lab.project / "train.log").read_text() == "the end\n"
    assert sorted(path.name for path in lab.project.glob("cache*")) == ["cache.data-00000-of-00001", "cache.index"]


@pytest.mark.thorough
def test_one_rank_writes_while_the_others_wait_in_the_scripts_own_collectives(lab):
    source = """
        from tflaunch.worker.files import waiting
        waiting.PATIENCE = 10_000
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        with strategy.scope():
            total = tf.Variable(0.0, aggregation=tf.VariableAggregation.SUM)
        data = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices(X).batch(16))
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(total=total), "saved" if RANK == 0 else "spare", 1)
        step = tf.function(lambda x: strategy.run(lambda rows: total.assign_add(tf.reduce_sum(rows)), [x]))
        for epoch in range(4):
            for x in data:
                step(x)
                if RANK == 0:
                    open("log", "a").write(f"{epoch}")
            manager.save()
            if RANK == 1:
                tf.io.gfile.rmtree("spare")
    """
    lab.run("up", "-n", 2, "--max-restarts", 0, lab.script(source))
    assert (lab.project / "log").read_text() == "000111222333" and not (lab.project / "spare").exists()
    assert sorted(path.name for path in lab.project.glob("saved/*.index")) == ["ckpt-4.index"]
