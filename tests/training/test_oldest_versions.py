"""Training under the oldest Python, TensorFlow and Keras that tflaunch supports."""

import samples
from lab import OLDEST_PYTHON

SCRIPT = """
    assert (sys.version_info[:2], tf.__version__[:5], keras.__version__[:5]) == ((3, 10), "2.20.", "3.12.")
    keras.utils.set_random_seed(0)
    model = net(keras.layers.BatchNormalization(), keras.layers.Dropout(0.2))
    history = model.fit(X, Y, batch_size=8, epochs=3, callbacks=[KillAt(10)], verbose=0)
    save(model.get_weights(), history.history)
"""


def test_a_recovered_run_has_the_single_process_answer(lab):
    # The packages are for the other Python alone, and the command would load them from its own PYTHONPATH.
    packages = samples.apart("oldest-tensorflow", by="setup-oldest-python")
    script = lab.script(SCRIPT, top="import sys")
    lab.run(script, program=OLDEST_PYTHON, env={"PYTHONPATH": packages})
    under = ("--python", OLDEST_PYTHON, "--env", f"PYTHONPATH={packages}")
    lab.run("up", "-n", 2, *under, "--checkpoint-every", "2steps", script)
    status = lab.status()
    assert status["restarts"] == 1 and status["resumed_from"] > 0 and lab.gap() < 1e-5
