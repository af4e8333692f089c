import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the simulated device needs torch 2.9")
@pytest.mark.parametrize("mode", ["like CUDA", "without float64", "as the default"])
def test_calls_give_the_cpu_s_results_on_a_simulated_device(mode):
    environment = os.environ | ({"SIM_MPS": "1"} if mode == "without float64" else {})
    command = [sys.executable, Path(__file__).with_name("on_devices.py"), mode]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert done.returncode == 0 and len(lines) == 21, done.stderr
    assert [line for line in lines if not line.endswith(" ok")] == []
