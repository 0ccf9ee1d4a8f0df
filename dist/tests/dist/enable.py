"""What `enable` does with another plugin's settings, and with a broken install."""

import os
import warnings

import braid_nccl

os.environ["NCCL_NET_PLUGIN"] = "other"
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    variables = braid_nccl.enable()
    assert braid_nccl.enable() == variables
assert [str(it.message) for it in caught] == ["Braid replaces NCCL_NET_PLUGIN=other"]
assert sorted(variables) == ["NCCL_NET", "NCCL_NET_PLUGIN", "NCCL_RMA_PLUGIN"]


def assert_refused(reason):
    before = dict(os.environ)
    try:
        braid_nccl.enable(gin=True, profiler=True)
    except OSError as error:
        assert reason in str(error), error
    else:
        raise AssertionError(f"no error about {reason}")
    assert os.environ == before


installed = braid_nccl._FOLDER
(installed / "lib/libnccl-profiler-braid.so").write_text("damaged")
assert_refused("libnccl-profiler-braid.so: file too short")
for folder in ("a,b", "long" * 50):
    braid_nccl._FOLDER = installed / folder
    assert_refused("at most 254 bytes")
