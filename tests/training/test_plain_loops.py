"""GradientTape loops with no strategy: ranks that go their own ways, and recovery. `cases/` has the mathematics."""

import pytest

from lab import against_one_process, largest_gap, thorough

LOOP = """
    import tflaunch
    keras.utils.set_random_seed(0)
    model, optimizer = net(keras.layers.Dropout(0.2)), keras.optimizers.Adam(0.01)

    def slopes(x, y):
        with tf.GradientTape() as tape:
            found = model(x, training=True)
            loss = tf.reduce_mean((found - y) ** 2) + tf.math.reduce_variance(found)
        return loss, tape.gradient(loss, model.trainable_variables)

    def eager(x, y, slopes=slopes):
        loss, gradients = slopes(x, y)
        optimizer.apply(gradients, model.trainable_variables)
        return loss

    traced, traced_slopes = tf.function(eager), tf.function(slopes)
    half_traced = lambda x, y: eager(x, y, traced_slopes)
    batch = lambda number: (tf.constant(X[number % 5 :: 5]), tf.constant(Y[number % 5 :: 5]))
"""
ALL_KINDS = ["eager", "traced", "half_traced"]


def ways(lab):
    return {one["way"] for one in lab.status()["sharing"] if one["what"] == "loop"}


def test_tracked_loops_recover_bit_for_bit_and_one_rank_may_call_the_model_alone(lab):
    loops = """
    losses, noisy = [], tf.function(lambda x, y: eager(x + tf.random.normal(tf.shape(x)), y))
    for number in range(tflaunch.track(model=model, optimizer=optimizer, losses=losses), 8):
        losses += [float(step(*batch(number))) for step in (eager, noisy, half_traced)]
        if RANK == 0:
            with tf.GradientTape() as tape:
                tape.watch(x := tf.constant(X))
                seen = model(x)
            assert tape.gradient(seen, x).shape == X.shape and model(X).shape == Y.shape
        tflaunch.progress(loss=losses[-1])
        if (RANK, ATTEMPT, number) == (1, 0, int(os.environ.get("KILL_AT", -1))):
            os._exit(9)
    save(model.get_weights(), losses)
    """
    output = against_one_process(lab, LOOP + loops, "--max-restarts", 0)
    assert output.count("only the calls of models and layers are cut in this loop") == 1 and ways(lab) == {2}
    assert "another way" not in output and "no automatic checkpoints" not in output
    (lab.project / "result-0.npz").rename(lab.project / "undisturbed.npz")
    lab.run("up", "-n", 2, "--checkpoint-every", "1steps", "--env", "KILL_AT=5", "script.py")
    assert lab.status()["restarts"] == 1 and lab.status()["resumed_from"] >= 4
    assert largest_gap(lab.project / "result-1.npz", lab.project / "undisturbed.npz") == 0


ALONE = {
    "from the start": "for number in range(6 * (RANK == 0)):\n        STEP(*batch(number))",
    "for longer": "for number in range(9 - 3 * RANK):\n        STEP(*batch(number))",
    "before a fit": "for number in range(9 - 3 * RANK):\n        STEP(*batch(number))\n    net().fit(X, Y, verbose=0)",
    "with other data": "for number in range(6):\n        STEP(*batch(number + RANK))",
    "with other targets later": "for number in range(9):\n        STEP(batch(number)[0], Y[:9] * (1 + RANK * (number > 4)))",
}


@pytest.mark.parametrize("step", [thorough(kind) for kind in ALL_KINDS])
@pytest.mark.parametrize("how", ALONE)
def test_the_chief_has_the_result_of_one_process_whatever_the_others_do(lab, how, step):
    lab.python(lab.script(f"{LOOP}    {ALONE[how].replace('STEP', step)}\n    save(model.get_weights())"))
    output = lab.run("up", "-n", 2, "--max-restarts", 0, "script.py")
    assert lab.gap(ranks=[0]) < 1e-5 and lab.status()["failures"] == []
    takes_the_chiefs_batch = step == "traced" and how.startswith("with other")
    assert "take the chief's" in output if takes_the_chiefs_batch else "warning" in output


HARD = {
    "a gradient of one output by another": """
        both = keras.Model(model.inputs, [model.layers[0].output, model.outputs[0]])
        def step(x, y):
            with tf.GradientTape() as tape:
                inner, found = both([x])
            return eager(x + tape.gradient(found, inner)[:, :4], y)
    """,
    "a Jacobian": """
        def step(x, y):
            with tf.GradientTape() as tape:
                tape.watch(x)
                found = model(x)
            return eager(x + tape.batch_jacobian(found, x)[:, 0], y)
    """,
    "a layer that keeps its output": """
        class Keeps(keras.layers.Dense):
            def call(self, x):
                self.last = super().call(x)
                return self.last
        model = net(keeps := Keeps(3))
        step = lambda x, y: eager(x, y) + tf.reduce_max(keeps.last)
    """,
    "a layer that hands its output out": """
        kept = []
        model = net(keras.layers.Lambda(lambda x: kept.append(x) or x))
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2 * kept[-1])
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
            return loss
    """,
    "noise from NumPy in a layer": """
        model = net(keras.layers.Lambda(lambda x: x + np.random.normal(size=x.shape), output_shape=(6,)))
        step = eager
    """,
    "noise from NumPy in a trace": """
        step = tf.function(lambda x, y: eager(x + np.random.normal(size=4), y))
    """,
    "an iterator in a trace": """
        rows = iter(tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(7))
        step = tf.function(lambda x, y: eager(*next(rows)))
    """,
    "a loop in a trace": """
        @tf.function
        def step(x, y):
            loss = eager(x, y)
            for shift in tf.range(3.0):
                loss += eager(x + shift, y)
            return loss
    """,
    "a trace without arguments": """
        on_all_rows = tf.function(lambda: eager(X, Y))
        step = lambda x, y: on_all_rows()
    """,
    "XLA": """
        step = tf.function(eager, jit_compile=True)
    """,
    "a model built by its first step": """
        model = keras.Sequential([keras.layers.Dense(3), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
        step = traced
    """,
    "a tape around a trace": """
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = traced_slopes(x, y)[0]
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
            return loss
    """,
}


@pytest.mark.parametrize("name", [thorough(name) for name in HARD])
def test_what_cannot_be_cut_has_the_result_of_one_process(lab, name):
    source = LOOP + HARD[name].replace("\n        ", "\n    ").rstrip(" ")
    source += "    losses = [step(*batch(number)) for number in range(8)]\n    save(model.get_weights(), losses)"
    assert "Traceback" not in against_one_process(lab, source, "--max-restarts", 0)


@pytest.mark.thorough
def test_a_loop_on_each_workers_own_data_is_refused(lab):
    output = lab.run("up", "-n", 2, "--input", "own", lab.script(LOOP + "    eager(*batch(RANK))"), code=1)
    assert "would train each worker's own model" in output and "Traceback" not in output
