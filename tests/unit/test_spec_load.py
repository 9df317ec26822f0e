import re
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tflaunch.config.load import MAX_BYTES, load_spec
from tflaunch.config.model import HostEntry, Spec
from tflaunch.errors import UsageError

ROOT = Path(__file__).parents[2]
FULL = """\
name: flowers
workers: 4
hosts:
  - alice@gpu1.lab:2222
  - gpu[02-03]
  - host: gpu5
    address: 10.0.0.5
    workers: 2
    gpus: [0, 1]
    python: ~/venv/bin/python
  - {host: gpu6, spare: true}
ssh: {config: ./ssh_config, options: {ConnectTimeout: 10}}
python: python3
include: [data/, ~/more]
max_upload: 2GiB
workdir: ~/tflaunch
ports: 20000-20100
env: {TF_FOLDER: /data/out}
setup: pip install -r requirements.txt
recovery: {max_restarts: 0, min_workers: 2, hang_timeout: 5m}
checkpoint: {every: 100steps, keep: 3, dir: ../ckpt}
"""

seeded = settings(
    derandomize=True, deadline=None, max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        Path("cluster.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_spec(Path("cluster.yaml"))

    return load


@pytest.fixture
def refusal(load):
    def refusal(content):
        with pytest.raises(UsageError) as caught:
            load(content)
        return str(caught.value)

    return refusal


def test_every_key(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/al")
    (tmp_path / "cluster.yaml").write_text(FULL)
    assert load_spec(tmp_path / "cluster.yaml").model_dump(exclude_defaults=True) == {
        "name": "flowers",
        "workers": 4,
        "hosts": [
            {"host": "alice@gpu1.lab:2222"},
            {"host": "gpu02"},
            {"host": "gpu03"},
            {"host": "gpu5", "address": "10.0.0.5", "workers": 2, "gpus": [0, 1], "python": "~/venv/bin/python"},
            {"host": "gpu6", "spare": True},
        ],
        "ssh": {"config": str(tmp_path / "ssh_config"), "options": {"ConnectTimeout": "10"}},
        "python": "python3",
        "include": [str(tmp_path / "data"), "/home/al/more"],
        "max_upload": 2**31,
        "workdir": "~/tflaunch",
        "ports": (20000, 20100),
        "env": {"TF_FOLDER": "/data/out"},
        "setup": "pip install -r requirements.txt",
        "recovery": {"max_restarts": 0, "min_workers": 2, "hang_timeout": 300.0},
        "checkpoint": {"every": ("steps", 100), "keep": 3, "dir": str(tmp_path.parent / "ckpt")},
    }


def test_scheduler_sections(load):
    slurm = load("slurm: {partition: gpu, nodes: 2, time: 4:00:00, options: {account: 010}}").slurm
    assert slurm.model_dump() == {"partition": "gpu", "nodes": 2, "time": "4:00:00", "options": {"account": "010"}}
    kubernetes = load("kubernetes: {image: 'train:1', namespace: no, volume_claim: ckpt}").kubernetes
    assert kubernetes.model_dump(exclude_none=True) == {"image": "train:1", "namespace": "no", "volume_claim": "ckpt"}


def test_the_shipped_spec_runs_locally_and_its_comments_are_valid(load):
    shipped = (ROOT / "cluster.yaml").read_text()
    assert load(shipped) == Spec(workers=2)
    *common, hosts, slurm, kubernetes = re.sub(r"(?m)^# (?= *(\w+:|- ))", "", shipped).split("\n\n")
    for key, section in {"hosts": hosts, "slurm": slurm, "kubernetes": kubernetes}.items():
        spec = load("\n".join([*common, section]))
        assert spec.checkpoint.keep == 3 and getattr(spec, key)


def test_the_manual_shows_a_valid_spec_and_real_errors(load, refusal):
    manual = (ROOT / "docs" / "cluster-spec.md").read_text()
    assert load(re.search(r"(?s)```yaml\n(.*?)```", manual)[1]).workers == 2
    assert refusal("worker: 2\nmax_restarts: 1\ncheckpoint:\n  every: 100\n") in manual


SAVED_FORMS = {
    **{name: FULL.encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]},
    "crlf": FULL.replace("\n", "\r\n"),
    "latin-1 comment": ("# café\n" + FULL).encode("latin-1"),
    "quoted number": FULL.replace("workers: 4", 'workers: "4"'),
    "tabs that are no indent": FULL.replace("workers: 4", "workers:\t4\t# four\n\t\n\t# note"),
    "document markers": f"---\n{FULL}...\n---\n",
    "anchor": FULL.replace("  workers: 2", "  workers: &two 2").replace("min_workers: 2", "min_workers: *two"),
    "anchor named twice": re.sub(r"(?<!_)workers: ", r"\g<0>&n ", FULL).replace("min_workers: 2", "min_workers: *n"),
    "empty sections": FULL + "slurm:\nkubernetes: {}\n",
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_equal_the_clean_file(load, form):
    assert load(SAVED_FORMS[form]) == load(FULL)


@pytest.mark.parametrize(
    "content",
    ["", "# none\n", "---\n", "{}", "hosts:\nssh:\nenv:\nrecovery: ~\nname: null", "slurm: {nodes: , options: {}}"],
)
def test_empty_forms(load, content):
    assert load(content) == Spec()


@pytest.mark.parametrize("text", ["no", "010", "1.10", "4:00:00", "1e3", "0x1F", "2024-01-02", "null", "~", "日本"])
def test_text_stays_text(load, text):
    value = load(f"env:\n  ON: {text}\n").env["ON"]
    assert value == text and type(value) is str


def test_a_leading_zero_is_not_octal(load):
    assert load("workers: 010").workers == 10


def test_a_bare_tilde_is_home_where_a_folder_is_meant(load):
    spec = load("workdir: ~\ncheckpoint: {dir: ~}")
    assert (spec.workdir, spec.checkpoint.dir) == ("~", str(Path.home()))


def test_a_merge_gives_way_to_own_keys(load):
    spec = load("hosts:\n- &a {host: a, workers: 2, gpus: none}\n- {host: b, <<: *a}")
    assert spec.hosts[1] == HostEntry(host="b", workers=2, gpus=[])


def test_one_machine_may_be_listed_with_two_ports(load):
    assert len(load("hosts: ['a:2201', 'a:2202']").hosts) == 2


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("hosts:\n- a\n- host: b\n  worker: 2", 4, 'unknown key "worker" under hosts[1]. Did you mean "workers"?'),
        ("recovery:\n  max-restarts:", 2, 'Did you mean "max_restarts"?'),
        ("recovery:\n  name: a", 2, "belongs at the top level"),
        ("slurm: {zzz: 1}", 1, "The keys here are partition, nodes"),
        ("recovery: {max_restarts:5}", 1, "space after the colon"),
        ("workers: 1\nname: a\nworkers: 2", 3, 'duplicate key "workers", first set on line 1'),
        ("recovery:\n\tmax_restarts: 1", 2, "indented with a tab"),
        ("recovery:\n  min_workers: 1\n  \tmax_restarts: 1", 3, "indented with a tab"),
        ("name: a\nworkers:\xa02", 2, "U+00A0"),
        ("```yaml\nworkers: 2\n```", 1, "Markdown"),
        ("name: a\nworkers:2\npython: b", 2, "space after the colon"),
        ("name: 'a\nworkers: 2\n", 1, "never closed"),
        ("hosts: [gpu[1-4]]", 1, "quote any value with brackets"),
        ("name: a\n---\nname: b", 3, "second document"),
        ("name: !!python/name:os.sep ''", 1, "tag"),
        ("hosts: &a [*a]", 1, "alias"),
        ("\nsetup: a\x07", 2, "U+0007"),
        (b"\nsetup: caf\xe9 au lait", 2, "UTF-8"),
        ('setup: "a\\0"', 1, "backslash"),
        ("- workers: 2", 1, '"key: value"'),
        ("checkpoint: 30s", 1, "The keys are every, keep, dir"),
        ("workers: 0", 1, "from 1 to 1024"),
        ("workers: 1025", 1, "from 1 to 1024"),
        ("workers: true", 1, 'workers: "true" is not a whole number'),
        ("workers: [2]", 1, "single value"),
        ("recovery:\n  hang_timeout: soon", 2, 'recovery.hang_timeout: "soon" is not a duration'),
        ("checkpoint: {dir: ''}", 1, "empty"),
        ("ssh:\n  options:\n    Compression:", 3, "no value"),
        ("hosts:\n- workers: 2", 2, 'hosts[0] has no "host"'),
        ("hosts:\n- {host: a, spare: maybe}", 2, "true or false"),
        ("hosts:\n- a[1-3]\n- b c", 3, "not a host"),
        ("hosts:\n- a[1-3]\n- b\n- al@A2", 4, "listed twice"),
        ("hosts:\n- host: a[1-2]\n  address: 10.0.0.1", 3, "share one address"),
        ("hosts:\n- a[1-1000]\n- b[1-1000]", 3, "more than 1024 hosts"),
        ("hosts:\n- host: a[1-2]\n  workers: 600", 1, "more than 1024 workers"),
        ("\nhosts:\n- {host: a, spare: yes}", 2, "every host is a spare"),
        ("workers: 2\nrecovery:\n  min_workers: 3", 3, 'more than "workers"'),
        ("slurm: {nodes: 2}\nkubernetes: {image: a}", 2, 'kubernetes: this and "slurm"'),
        ("hosts: [a]\nslurm: {nodes: 2}", 2, 'slurm: this and "hosts"'),
        pytest.param("env: " + "[" * 50_000, 1, "20 levels", id="nesting"),
        pytest.param(
            "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 10}]\n" for i in range(12)),
            6,
            "aliases expanded",
            id="many aliases",
        ),
        pytest.param(f"setup: &a {'x' * 50_000}\ninclude: [{'*a,' * 100}]", 2, "aliases expanded", id="long aliases"),
    ],
)
def test_an_error_names_the_line_and_the_fix(refusal, content, line, words):
    message = refusal(content)
    assert message.startswith(f"cluster.yaml:{line}: ")
    assert words in message


def test_errors_come_in_file_order_and_are_capped(refusal):
    lines = refusal("".join(f"k{i}: 1\n" for i in range(12)) + "name: .").splitlines()
    assert [line.split(":")[1] for line in lines[:-1]] == [str(i) for i in range(1, 11)]
    assert lines[-1] == "cluster.yaml: and 3 more errors."


@pytest.mark.parametrize(
    "content",
    [
        "env: A=hunter2",
        "env: [A=hunter2]",
        "env: {A=hunter2}",
        "env: {A=hunter2, A=hunter2}",
        "env: {A: x,hunter2}",
        "env: {A: hunter2, A: hunter2}",
        "env:\nA=hunter2: x",
        *(f"env:\n  A: {start}hunter2" for start in ["*", "&", "!", "@", "'", "[", "|", "x: ", '"\\q']),
        "env:\n  A: {hunter2: 1}",
        "env:\n  A B: hunter2",
    ],
)
def test_errors_never_show_an_env_value(refusal, content):
    assert "hunter2" not in refusal(content)


def test_files_that_are_no_spec(tmp_path, refusal):
    assert "binary" in refusal(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    assert "at most 256 KiB" in refusal("#" * (MAX_BYTES + 1))
    (tmp_path / "loop").symlink_to("loop")
    for path, words in [(tmp_path / "none", "no such file"), (tmp_path, "folder"), (tmp_path / "loop", "cannot read")]:
        with pytest.raises(UsageError, match=words):
            load_spec(path)


@seeded
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\ufffd")))
def test_any_env_value_survives(load, value):
    assert load(yaml.safe_dump({"env": {"A": value}})).env == {"A": value}


@seeded
@given(st.integers(0, len(FULL)), st.integers(0, 12), st.text(" \t\n:-[]{},&*!|>'\"#%?<~\\a0", max_size=4))
def test_a_damaged_file_loads_or_names_a_line(load, start, length, typed):
    try:
        load(FULL[:start] + typed + FULL[start + length :])
    except UsageError as error:
        assert all(re.match(r"cluster\.yaml:(\d+:| and) ", line) for line in str(error).splitlines())
