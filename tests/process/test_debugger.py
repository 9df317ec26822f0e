"""`breakpoint()` and pdb, in a real terminal and without one."""

import signal
import sys

import pytest

import samples
from lab import OLDEST_PYTHON, TFLAUNCH, need, thorough, until
from plain_ssh import one_remote_host
from terminals import Terminal

SCRIPT = """\
    import sys
    def double(x):
        return 2 * x
    value = 20
    print("before")
    breakpoint()
    print("stepped over")
    value = double(value)
    print("value", value, "input", sys.stdin.isatty() or repr(sys.stdin.read()))
"""
# What a worker says of itself inside a callback, in the middle of an epoch.
IN_A_STEP = """\
    from tflaunch.worker.core.runtime import run
    run.progress.hold_stops("a fit")
    run.progress.enter("train")
    run.progress.stepped(rows=8)
    try:
        breakpoint()
        run.progress.stepped(rows=8)
    except BaseException:
        print("caught")
    run.progress.enter("script")
    print("went on")
"""


def up(lab, source, *flags):
    return Terminal(lab, "up", "-n", 1, *flags, lab.write("script.py", source))


def assert_one_attempt(lab, state):
    assert (len(lab.events("attempt")), lab.events("state")[-1]["state"]) == (1, state)
    lab.assert_no_processes()


def session(screen):
    return screen[screen.index("before") : next(at for at, line in enumerate(screen) if line.startswith("value"))]


def test_a_session_reads_as_under_python(light):
    light.env["TFLAUNCH_HOME"] = str(home := light.home / ("long" * 30))  # longer than a socket's address
    terminal, plain = up(light, SCRIPT), Terminal(light, "script.py", program=sys.executable)
    for one in (terminal, plain):
        one.answer(
            "p value",
            f"p {'1 + ' * 30}1",
            "\x1b[A",
            "n",
            "l 3,8",
            "s",
            "w",
            "up",
            "!value = 21",
            "p val\t",
            "down",
            "!x = 21",
            "c",
        )
    screen = terminal.finish()
    assert session(screen) == session(plain.finish())
    assert "value 42 input ''" in screen
    assert not any("last checkpoint: " in line for line in screen)
    assert not [path for path in home.rglob("*") if path.is_socket()]


def test_the_prompt_is_no_hang_and_ctrl_c_only_cancels_a_command(light):
    terminal = up(light, IN_A_STEP, "--hang-timeout", "1s")
    terminal.answer("import time; time.sleep(3)", "print('a' + 'sleep'); time.sleep(600)")
    terminal.expect("asleep")
    terminal.type("\x1a\x03")  # Ctrl-Z does nothing
    terminal.expect("KeyboardInterrupt")
    terminal.answer("c")
    assert "went on" in terminal.finish()
    assert_one_attempt(light, "succeeded")


@pytest.mark.parametrize("keys", ["q\n", thorough("\x04")])
def test_quitting_stops_the_run_and_no_script_can_catch_it(light, keys):
    terminal = up(light, IN_A_STEP)
    terminal.expect("(Pdb) ")
    terminal.type(keys)
    assert not {"caught", "went on"} & set(terminal.finish(130))
    assert_one_attempt(light, "stopped")
    assert not light.events("failure")


@pytest.mark.parametrize("how", [["down"], thorough(["down", "--now"]), thorough(signal.SIGTERM)])
def test_down_does_not_wait_for_the_prompt(light, how):
    terminal = up(light, IN_A_STEP)
    terminal.expect("(Pdb) ")
    light.run(*how) if isinstance(how, list) else terminal.process.send_signal(how)
    screen = "\n".join(terminal.finish(130))
    assert "did not reach the end of a step" not in screen
    assert ("no checkpoint can be taken in the debugger" in screen) == (how != ["down", "--now"])
    assert_one_attempt(light, "stopped")


@pytest.mark.parametrize("how", ["closed", thorough("killed")])
def test_losing_the_terminal_at_the_prompt_ends_the_run(light, how):
    terminal = up(light, IN_A_STEP)
    terminal.expect("(Pdb) ")
    terminal.close() if how == "closed" else terminal.process.kill()
    assert "the terminal was closed" in light.run("wait", code=1)
    assert_one_attempt(light, "failed")


@pytest.mark.parametrize(
    ("call", "flags", "cause"),
    [
        ("breakpoint()", ["-n", 2], "cannot be used with 2 workers"),
        ("import pdb; pdb.set_trace()", ["-n", 1, "--detach"], "no terminal"),
        thorough("import pdb; pdb.run('1')", ["-n", 2], "cannot be used with 2 workers"),
    ],
)
def test_a_run_that_cannot_be_debugged_ends_and_says_how_to(light, call, flags, cause):
    terminal = Terminal(light, "up", *flags, light.write("script.py", f"x = 1\n{call}\nprint('went on')"))
    said = light.wait_for("failure")["message"]
    assert all(part in said for part in ("script.py:2,", cause, "--workers 1", "PYTHONBREAKPOINT=0"))
    until(lambda: terminal.written and terminal.process.poll() is not None)
    assert "went on" not in terminal.written
    light.run("wait", code=1)
    assert_one_attempt(light, "failed")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("up -n 1 script.py | cat", "no terminal"),
        ("up -n 1 script.py </dev/null", "no terminal"),
        ("up -n 1 script.py & wait", "no terminal"),
        ("verify script.py", "`tflaunch verify` gives it no terminal"),
        ("sweep -n 1 --env-grid A=1 script.py", "no terminal"),
    ],
)
def test_only_a_viewer_in_the_foreground_lends_its_terminal(light, command, cause):
    light.write("script.py", SCRIPT)
    screen = Terminal(light, "-mc", f"{TFLAUNCH} {command}; true", program="bash").finish()
    assert cause in " ".join(screen) and "script.py:6" in " ".join(screen)


@pytest.mark.thorough
def test_a_remote_worker_gets_no_terminal(light):
    one_remote_host(light, sys.executable)
    screen = " ".join(up(light, SCRIPT, "--env", "TFLAUNCH_COLD_START=1").finish(1))
    assert "script.py:6, but no terminal on its machine" in screen
    assert_one_attempt(light, "failed")


@pytest.mark.thorough
def test_a_project_may_have_its_own_pdb(light):
    light.write("pdb.py", "proteins = 3")
    assert "3 proteins" in light.run("up", "-n", 1, light.write("a.py", "import pdb; print(pdb.proteins, 'proteins')"))


def test_pythonbreakpoint_0_passes_over_it(light):
    output = light.run("up", "-n", 2, "--env", "PYTHONBREAKPOINT=0", light.write("script.py", SCRIPT))
    assert "value 40" in output


@pytest.mark.thorough
def test_attach_and_restart_lend_their_terminals(light):
    source = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\nbreakpoint()\nprint('went on')"
    light.run("up", "-n", 1, "--detach", light.write("script.py", source))
    terminal = Terminal(light, "attach")
    terminal.expect("attached")
    light.write("go", "")
    terminal.answer("q")
    terminal.finish(130)
    terminal = Terminal(light, "restart")
    terminal.answer("c")
    assert "went on" in terminal.finish()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("breakpoint()", ["n"]),
        ("import pdb\ntry: 1 / 0\nexcept Exception: pdb.post_mortem()", ["c"]),
        ("import threading\ndef work():\n  breakpoint()\n  pass\nthreading.Thread(target=work).start()", ["c"]),
        ("import socket\nsocket.setdefaulttimeout(0.001)\nfor _ in 'ab':\n  breakpoint()", ["c", "c"]),
        ("breakpoint()\npass", ["debug abs(1)", "q", "c"]),
    ],
    ids=["last line", "post mortem", "thread", "twice", "nested"],
)
def test_other_ways_into_the_debugger(light, source, lines):
    terminal = up(light, source)
    terminal.answer("p 6 * 7")
    for line in lines:
        terminal.expect("\n(")
        terminal.type(line + "\n")
    screen = terminal.finish()
    assert "42" in screen and not any("warning" in line for line in screen)


@pytest.mark.thorough
def test_under_the_oldest_python(light):
    need(OLDEST_PYTHON.exists(), "Python 3.10")
    light.env["PYTHONPATH"] = samples.apart("wrapt")
    terminal = up(light, SCRIPT, "--python", OLDEST_PYTHON)
    terminal.answer("n", "c")
    assert "value 40 input ''" in terminal.finish()


@pytest.mark.thorough
def test_in_a_worker_that_was_forked_with_tensorflow_loaded(lab):
    terminal = up(lab, "import keras\nx = keras.ops.ones(2)\nbreakpoint()\nprint('went on')")
    terminal.answer("p float(keras.ops.sum(x)) * 21", "c")
    assert {"42.0", "went on"} <= set(terminal.finish())


@pytest.mark.thorough
def test_time_at_the_prompt_is_no_part_of_a_step(light):
    terminal = up(light, IN_A_STEP)
    terminal.answer("import time; time.sleep(3)", "c")
    terminal.finish()
    status = light.status()
    assert status["training_time"] < 3 and status["workers"][0]["step_time"] < 3


@pytest.mark.thorough
def test_a_prompt_in_the_middle_of_a_real_fit(lab):
    source = """
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: batch == 1 and breakpoint())
    net().fit(X, Y, batch_size=16, verbose=0, callbacks=[stop])
    """
    terminal = Terminal(lab, "up", "-n", 1, "--hang-timeout", "2s", lab.script(source))
    terminal.answer("import time; time.sleep(4)", "c")
    terminal.finish()
    assert_one_attempt(lab, "succeeded")
