"""A sweep of a Keras script."""

import json
import signal

import pytest

from lab import until


def test_a_keras_sweep_resumes_from_its_checkpoint_and_feeds_a_report(lab):
    script = lab.script(
        """
        class Pace(keras.callbacks.Callback):
            def on_train_batch_begin(self, batch, logs=None):
                time.sleep(0.05 * RANK)
                if RANK == 1 and ATTEMPT == 0 and int(self.model.optimizer.iterations) >= 7:
                    open("midway", "w").close()
                    time.sleep(0.5)

        history = net().fit(X, Y, batch_size=9, epochs=8, callbacks=[Pace()], verbose=0)
        print(f"final_loss={history.history['loss'][-1]}")
        """
    )
    command = ["sweep", "--name", "real", "-n", "2,1", script]
    first = lab.start(*command)
    until((lab.project / "midway").exists)
    first.send_signal(signal.SIGINT)
    lab.finish(first, 130)
    stopped = lab.status("real.1")
    assert 7 <= stopped["checkpoint_step"] == stopped["step"] < 40
    lab.run(*command)
    result = json.loads((lab.home / "sweeps/real/results.json").read_text())
    two, one = result["points"]
    assert lab.status("real.1")["resumed_from"] == stopped["step"]
    assert two["metrics"]["loss"] == pytest.approx(one["metrics"]["loss"], rel=1e-4)
    assert one["metrics"]["final_loss"] == pytest.approx(one["metrics"]["loss"], rel=1e-6)
    assert result["compared_by"] == "samples_per_second" and result["fastest"] == (
        "real.2" if one["speedup"] > 1 else "real.1"
    )
    assert 0 < two["samples_per_second"] < 9 / 0.03
    assert one["speedup"] == pytest.approx(one["samples_per_second"] / two["samples_per_second"], rel=1e-4)

    lab.run("report", "real")
    page = (lab.project / "real-report.html").read_text()
    assert page.count("is a straggler") == 1 and "Rank 1 on localhost is a straggler" in page
    loss = page.partition("<figcaption>loss</figcaption>")[2].partition("</figure>")[0]
    assert loss.count("<circle") == 16 and f"{one['metrics']['loss']:.7g} at 8" in loss
