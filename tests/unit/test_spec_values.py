import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tflaunch.config import hosts, values

ACCEPTED = {
    values.parse_duration: {"90": 90, "30s": 30, "5m": 300, "1h30m": 5400, "1.5s": 1.5, "2 Min": 120, "500ms": 0.5},
    values.parse_interval: {
        "30s": ("seconds", 30),
        "100steps": ("steps", 100),
        "1 step": ("steps", 1),
        "epoch": ("epoch", 1),
    },
    values.parse_size: {"500MB": 500_000_000, "2GiB": 2**31, "4.1 mb": 4_100_000, "12": 12},
    values.parse_gpus: {"0,1": [0, 1], "0-3": [0, 1, 2, 3], "3, 0-1": [3, 0, 1], "none": []},
    values.parse_port_range: {"20000-20100": (20000, 20100), "2222": (2222, 2222)},
    values.check_name: {"a": "a", "_v1.10-b": "_v1.10-b", "x" * 63: "x" * 63},
    values.check_env_key: {"TF_FOLDER": "TF_FOLDER", "_x1": "_x1"},
    hosts.expand: {
        "gpu1": ["gpu1"],
        "gpu[02-04]": ["gpu02", "gpu03", "gpu04"],
        "n[009-011,20]": ["n009", "n010", "n011", "n20"],
        "n[9-10]": ["n9", "n10"],
        "al@r[1-2]n[1,3]:22": ["al@r1n1:22", "al@r1n3:22", "al@r2n1:22", "al@r2n3:22"],
        "[::1]:22": ["[::1]:22"],
    },
    hosts.split_target: {
        "alice@gpu1.lab:2222": ("alice", "gpu1.lab", 2222),
        "my_alias": (None, "my_alias", None),
        "al@corp.example@gpu1": ("al@corp.example", "gpu1", None),
        "[::1]:22": (None, "::1", 22),
        "al@[::1]": ("al", "::1", None),
        "2001:db8::22": (None, "2001:db8::22", None),
        "fe80::1%eth0": (None, "fe80::1%eth0", None),
    },
    hosts.check_address: {"10.0.0.5": "10.0.0.5", "[::1]": "::1"},
}

REFUSED = {
    values.parse_duration: {
        "": "like 30s",
        "0": "above zero",
        "-5s": "like",
        "inf": "like",
        "1h30": "like",
        "5x": "5x",
    },
    values.parse_interval: {"100": "100steps", "0steps": "above zero", "1.5steps": "like", "2epochs": "like"},
    values.parse_size: {"big": "like 500MB", "0": "one byte", "5 parsecs": "like", "1,5GB": "like"},
    values.parse_gpus: {"": "like", "0,0": "twice", "3-1": "like", "-1": "like", "0-999999999": "like"},
    values.parse_port_range: {"0-10": "1-65535", "9-8": "lowest first", "1-65536": "1-65535"},
    values.check_name: {"": "Use", ".a": "start", "-a": "start", "a/b": "Use", "a\n": "Use", "x" * 64: "63"},
    values.check_env_key: {"": "letters", "1A": "digit", "A B": "letters"},
    hosts.expand: {
        "n[4-2]": "Write 2-4",
        "n[a-c]": "bad range",
        "n[1-3": "not a host",
        "n[1-999999999]": "more than 1024",
        "a[1-1000]b[1-1000]c[1-1000]": "more than 1024",
    },
    hosts.split_target: {
        **dict.fromkeys(["", "-v", "al@-v", "-l@a", "@a", "a b", "a;b", "$(a)", "a\n", "fe80::1%$x"], "not a host"),
        **dict.fromkeys(["a:", "a:0", "a:65536", "a:ssh", "[::1]:x"], "bad port"),
    },
    hosts.check_address: {"10.0.0.5:80": "no user or port"},
}


def cases(table):
    return [(parse, text, outcome) for parse, rows in table.items() for text, outcome in rows.items()]


@pytest.mark.parametrize(("parse", "text", "expected"), cases(ACCEPTED))
def test_accepts(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(("parse", "text", "advice"), cases(REFUSED))
def test_refuses_with_advice(parse, text, advice):
    with pytest.raises(ValueError, match=advice):
        parse(text)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.sampled_from(list(ACCEPTED)), st.text("0123456789.,-[]:@ smhB\n\x1b²٣", max_size=12))
def test_any_refusal_is_one_printable_sentence(parse, text):
    try:
        parse(text)
    except ValueError as error:
        assert str(error).isprintable() and str(error).endswith(".")


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2000), st.integers(0, 50), st.integers(1, 5))
def test_a_range_keeps_its_padding(first, more, width):
    pattern = f"n[{first:0{width}}-{first + more:0{width}}]"
    assert hosts.expand(pattern) == [f"n{i:0{width}}" for i in range(first, first + more + 1)]


def test_values_and_hosts_load_neither_pydantic_nor_yaml():
    code = "import sys, tflaunch.config.hosts, tflaunch.config.values; print({'pydantic', 'yaml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
