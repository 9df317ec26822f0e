"""A run must never succeed with a wrong model."""

import pytest

from lab import thorough


def layer(body):
    return f"""
        class Odd(keras.layers.Layer):
            def call(self, x):
                {body}
        net(Odd(name="odd")).fit(X, Y, batch_size=8, epochs=6, verbose=0)
    """


REFUSED = {
    "arrays": ("net().fit(X + np.random.default_rng(os.getpid()).random(), Y)", "diverged", "--input own"),
    "order": (
        "net().fit(tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(45, seed=os.getpid()).batch(8))",
        "diverged",
        "process id",
    ),
    "length": ("net().fit(((X[:4], Y[:4]) for _ in range(5 + RANK)))", "diverged", "in number"),
    "weights": (
        """
        model = net()
        meddle = lambda *_: model.weights[0].assign_add(RANK * 0.01 * tf.ones((4, 6)))
        model.fit(X, Y, epochs=2, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=meddle)])
        """,
        "diverged",
        "dense/kernel differs",
    ),
    "version": ("keras.__version__ = '3.99.0'; net().fit(X, Y)", "exception", "--allow-untested-keras"),
}
FURTHER = ("order", "length")


@pytest.mark.parametrize("case", [thorough(name) if name in FURTHER else name for name in REFUSED])
def test_it_stops_with_the_reason_and_no_retry(lab, case):
    source, kind, reason = REFUSED[case]
    output = lab.run("up", "-n", 2, lab.script(source), code=1)
    (failure,) = lab.status()["failures"]
    assert failure["kind"] == kind and reason in failure["message"]
    assert "Traceback" not in output
    lab.assert_no_processes()


def test_every_override_is_named_once(lab):
    source = layer("return x - tf.reduce_mean(x, 0)") + "\n        net(keras.layers.BatchNormalization()).fit(X, Y)"
    flags = ["--no-gradient-check", "--no-guard", "--local-batchnorm"]
    output = lab.run(
        "up",
        "-n",
        2,
        *flags,
        "--allow-untested-keras",
        lab.script(source, top="import keras; keras.__version__ = '4.0'"),
    )
    assert [output.count(flag) for flag in [*flags, "this is 4.0"]] == [1, 1, 1, 1]


def test_training_on_one_rank_alone_fails_at_once(lab):
    output = lab.run("up", "-n", 2, "--max-restarts", 0, lab.script("RANK == 0 and net().fit(X, Y)"), code=1)
    assert "rank 1 on localhost ended with exit code 0" in output
