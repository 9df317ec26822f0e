import pytest

pytest.register_assert_rewrite("lab")

from hosts import Hosts, available  # noqa: E402

from lab import ROOT, Lab, need  # noqa: E402


@pytest.fixture
def lab(tmp_path):
    made = Lab(tmp_path)
    yield made
    made.close()


@pytest.fixture
def light(lab):
    """For scripts without TensorFlow: a cold start does not import it for them."""
    lab.env["TFLAUNCH_COLD_START"] = "1"
    return lab


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    made = Lab(tmp_path_factory.mktemp("shared"))
    yield made
    made.close()


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The folder of a run of `trainer.py` on two workers in which nothing went wrong."""
    made = Lab(tmp_path_factory.mktemp("undisturbed"))
    made.run("up", "-n", 2, made.copy("trainer.py"))
    yield made.project
    made.close()


@pytest.fixture
def hosts(lab, tmp_path):
    """Four sshd hosts. The lab's commands then run in the controller's network."""
    need(available(), "root, iproute2 and OpenSSH")
    with Hosts(tmp_path / "hosts", 4, hidden=[lab.project, lab.home, ROOT / "launcher"]) as made:
        lab.prefix = made.controller
        yield made
