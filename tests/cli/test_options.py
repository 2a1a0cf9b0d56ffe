"""Options as people type them."""

import contextlib
import math
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tvm_droplet import InputError
from tvm_droplet.cli import main
from tvm_droplet.cli.entry import parse


def parsed(option, text):
    return getattr(parse(["tune", "matmul", f"--{option}={text}"]), option)


@pytest.mark.parametrize(
    ("text", "secs"),
    [("90", 90), ("90s", 90), ("1.5m", 90), ("1h30m", 5400), (" 2 MIN ", 120), ("1h 2m 3s", 3723)],
)
def test_durations(text, secs):
    assert parsed("time", text) == secs


@pytest.mark.parametrize(
    "text", ["", "-5", "0", "nan", "inf", "5ms", "1h30", "1,5m", "m", "9" * 400]
)
def test_bad_durations(text):
    with pytest.raises(InputError, match="--time"):
        parsed("time", text)


@pytest.mark.parametrize("sizes", ["1x3x224x224", "1,3,224,224", "[1, 3, 224, 224]"])
def test_shapes(sizes):
    assert parsed("shape", f"in=put:0={sizes}") == [("in=put:0", (1, 3, 224, 224))]


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("1..32x1..512", ("1..32", "1..512")),
        ("[1, 3, 32..640:32]", (1, 3, "32..640:32")),
        ("past_index + 1", ("past_index + 1",)),
    ],
)
def test_ranges_and_sums(text, sizes):
    assert parsed("shape", f"x={text}") == [("x", sizes)]


@settings(max_examples=150)
@given(st.text() | st.text("0123456789.,-+hms x=e\u0663\u00b2", max_size=12))
def test_parsers_give_a_sound_value_or_our_own_error(text):
    with contextlib.suppress(InputError):
        assert 0 < parsed("time", text) < math.inf
    with contextlib.suppress(InputError):
        assert parsed("trials", text) >= 0
    with contextlib.suppress(InputError):
        sizes = [size for _, shape in parsed("shape", text) for size in shape]
        assert all(isinstance(size, str) or size >= 0 for size in sizes)


@pytest.mark.parametrize(
    ("address", "host"), [("10.0.0.1:9190", "10.0.0.1"), ("[::1]:9190", "::1"), (" pi:9190", "pi")]
)
def test_tracker_addresses(address, host):
    assert parsed("rpc", address) == (host, 9190)


@pytest.mark.parametrize(
    ("address", "key"),
    [
        ("pi", "k"),
        ("pi:0", "k"),
        ("pi:70000", "k"),
        ("http://pi:1", "k"),
        ("pi:1", None),
        (None, "k"),
    ],
)
def test_bad_tracker_addresses(address, key, capsys):
    flags = [f"--{flag}={text}" for flag, text in (("rpc", address), ("rpc-key", key)) if text]
    assert main(["tune", "matmul", *flags]) == 2
    assert "--rpc" in capsys.readouterr().err


def test_a_reader_that_stops_early_causes_no_traceback():
    command = [sys.executable, "-m", "tvm_droplet", "list"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)
