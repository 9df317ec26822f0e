"""One call of fit never gets another's checkpoint, and workers that make different calls are stopped."""

import sys

import pytest

from lab import thorough, warnings_in


def test_every_change_to_a_call_shows_and_nothing_else_does(lab):
    lines = lab.run("up", "-n", 1, "--max-restarts", 0, lab.copy("identities.py")).splitlines()
    (count,) = (int(line.split()[1]) for line in lines if line.startswith("cases "))
    same, changed = ([line for line in lines if line.startswith(word)] for word in ("same ", "changed "))
    assert len(same) == len(changed) == count
    assert [line for line in same if not line.endswith("[]")] == []
    assert [line for line in changed if not line.endswith("True")] == []


SKIPPING = """
    import itertools, sys
    out = sys.argv[1]
    os.makedirs(out, exist_ok=True)
    keras.utils.set_random_seed(0)

    def train(name, make, *data, dies, **options):
        if os.path.exists(path := f"{out}/{name}.weights.h5"):
            return
        def die(batch, logs):
            if dies and RANK == 1 and batch == 2 and not os.path.exists(path + ".died"):
                open(path + ".died", "w").close()
                os._exit(9)
        model = make()
        model.fit(*data, epochs=2, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=die)], **options)
        model.save_weights(path)

    for fold in (0, 1):
        rows = tf.data.experimental.CsvDataset(f"fold{fold}.csv", [0.0] * 5).map(lambda *row: (tf.stack(row[:4]), row[4]))
        train(f"fold{fold}", net, rows.batch(9), dies=fold, shuffle=False)
    for member in (0, 1):  # they differ in nothing but the draws before them
        train(f"member{member}", net, X, Y, dies=member, batch_size=9)

    def at(rate):
        model = net()
        model.optimizer.learning_rate = rate
        return model

    trials = iter([0.1, 0.01])  # as a tuner would: nothing says which trial this is
    while True:
        if not (trial := [*itertools.islice(trials, 1)]):
            break
        train(f"rate{trial}", lambda: at(trial[0]), X, Y, dies=trial == [0.01], batch_size=9)

    model, results = net(), []
    for name in sorted(name for name in os.listdir(out) if name.endswith(".h5")):
        model.load_weights(f"{out}/{name}", skip_mismatch=True)
        results.append(model.get_weights())
    assert len(results) == 6
    save(results)
"""


def test_a_script_that_skips_finished_items_gives_each_its_own_weights(lab):
    for fold, slope in enumerate((2, -3)):
        lab.write(f"fold{fold}.csv", "".join(f"{n / 45},0.1,0.2,0.3,{slope * n / 45}\n" for n in range(45)))
    script = lab.script(SKIPPING)
    reference = lab.start(script, "alone", program=sys.executable)
    lab.run("up", "-n", 2, script, "together")
    lab.finish(reference)
    assert lab.status()["restarts"] == 3 and lab.gap() < 1e-5


@pytest.mark.thorough
def test_restart_trains_again_on_a_changed_file_and_not_for_an_edit_elsewhere(lab):
    source = """
        rows = tf.data.experimental.CsvDataset("data.csv", [0.0, 0.0]).map(lambda x, y: ([x], [y])).batch(4)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(0.5), "mse")
        model.fit(rows, epochs=2, verbose=0, shuffle=False)
        print("slope", model.get_weights()[0].item())
        raise SystemExit(2)
    """
    lab.write("data.csv", "1,2\n" * 8)
    assert "slope 2.0" in lab.run("up", "-n", 1, lab.script(source), code=1)
    lab.write("data.csv", "1,3\n" * 8)
    output = lab.run("restart", code=1)
    assert (
        "slope 3.0" in output and "trains from its start. It differs from the nearest saved call in its data" in output
    )
    lab.script("\n        # mended" + source.replace("raise SystemExit(2)", ""))
    assert "slope 3.0" in lab.run("restart")
    assert [event["finished"] for event in lab.events("resumed")] == [True]


def test_a_script_with_resume_logic_of_its_own_is_not_resumed_twice(lab):
    script = lab.script(
        """
        keras.utils.set_random_seed(0)
        kill, epochs = KillAt(9, 21), []
        note = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: RANK == 0 and print(epoch, file=open("epoch", "w")))
        first, start = net(), int(open("epoch").read()) + 1 if os.path.exists("epoch") else 0
        history = first.fit(X, Y, batch_size=12, epochs=4, initial_epoch=start, callbacks=[note, kill], verbose=0)
        second = net()
        second.fit(X, first.predict(X), batch_size=12, epochs=3, callbacks=[keras.callbacks.BackupAndRestore("backup"), kill], verbose=0)
        save(first.get_weights(), second.get_weights(), history.history, second.optimizer.iterations.numpy())
        """
    )
    lab.python(script)
    (lab.project / "epoch").unlink()
    lab.run("up", "-n", 2, "--checkpoint-every", "2steps", script)
    assert lab.status()["restarts"] == 2 and lab.gap() < 1e-5


@pytest.mark.thorough
def test_a_script_that_loads_its_own_last_weights_continues(lab):
    script = lab.script(
        """
        import pickle
        keras.utils.set_random_seed(0)
        kill = KillAt(11, 24)
        model = keras.models.load_model("last.keras") if os.path.exists("last.keras") else net(keras.layers.Dropout(0.1))
        slower = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.8 * rate)
        writers = [slower, keras.callbacks.ModelCheckpoint("last.keras"), kill]
        model.fit(X, Y, batch_size=12, epochs=4, callbacks=writers, verbose=0)

        def keep(batch, logs):
            if RANK == 0:
                with open("second.new", "wb") as file:
                    pickle.dump(second.get_weights(), file)
                os.replace("second.new", "second.pickle")
        second = net()
        if os.path.exists("second.pickle"):
            second.set_weights(pickle.load(open("second.pickle", "rb")))
        writers = [keras.callbacks.LambdaCallback(on_train_batch_end=keep), kill]
        second.fit(X, Y, batch_size=12, epochs=3, callbacks=writers, verbose=0)
        save(model.get_weights(), second.get_weights())
        """
    )
    lab.python(script)
    for name in ("last.keras", "second.pickle"):
        (lab.project / name).unlink()
    output = lab.run("up", "-n", 2, "--checkpoint-every", "3steps", script)
    assert lab.status()["restarts"] == 2 and lab.gap() < 1e-5 and not warnings_in(output)


DIFFERENT = {
    "optimizer.learning_rate is 0.75": "model = net(); model.optimizer.learning_rate = 0.25 + RANK / 2; model.fit(X, Y)",
    "layer 2.rate is 0.5": "net(keras.layers.Dropout(RANK / 2)).fit(X, Y)",
    "loss is 'mae'": "net(loss=['mse', 'mae'][RANK]).train_on_batch(X, Y)",
    "optimizer.momentum is 0.5": """
        strategy = tf.distribute.get_strategy()
        with strategy.scope():
            weight, optimizer = keras.Variable(1.0), keras.optimizers.SGD(momentum=RANK / 2)
        tf.function(lambda: strategy.run(lambda: optimizer.apply([tf.constant(1.0)], [weight])))()
    """,
    "class_weight[1] is 2": "net().fit(X, Y > 0, class_weight={0: 1, 1: 1 + RANK})",
}


@pytest.mark.parametrize("setting", [thorough(name) if number else name for number, name in enumerate(DIFFERENT)])
def test_workers_whose_settings_differ_are_stopped(lab, setting):
    output = lab.run("up", "-n", 2, lab.script(DIFFERENT[setting]), code=1)
    (failure,) = lab.status()["failures"]
    assert (failure["kind"], failure["rank"]) == ("diverged", 1) and f"its {setting}," in failure["message"]
    assert "Traceback" not in output and lab.status()["step"] == 0


@pytest.mark.thorough
def test_rows_that_others_append_to_a_log_stay(lab):
    script = lab.script(
        """
        def meddle(epoch, logs):
            if RANK == 0 and (ATTEMPT, epoch) in ((0, 0), (1, 2)):
                print(f"during,{ATTEMPT}", file=open("log.csv", "a"))
                raise SystemExit(2)
        log = keras.callbacks.CSVLogger("log.csv", append=True)
        keras.utils.set_random_seed(0)
        net().fit(X, Y, epochs=4, callbacks=[log, keras.callbacks.LambdaCallback(on_epoch_end=meddle)], verbose=0)
        """
    )
    log = lab.project / lab.write("log.csv", "epoch,loss\nbefore,0\n")
    lab.run("up", "-n", 2, "--checkpoint-every", "epoch", script, code=1)  # before its first checkpoint
    log.write_bytes(log.read_bytes() + b"between,0\n")
    lab.run("restart", code=1)
    log.write_bytes(log.read_bytes() + b"between,1\n")
    lab.run("restart")
    rows = [line if line[0].isalpha() else line[0] for line in log.read_text().splitlines()]
    assert rows == ["epoch,loss", "before,0", "during,0", "between,0", "0", "1", "during,1", "between,1", "2", "3"]
