"""What the wheel adds to `shapewise compile`; tests/kernel has the rest."""

import json

from harness import ROOT


def test_nvrtc_is_found_beside_a_wheel_that_is_not_activated(project):
    unset = dict.fromkeys(["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH", "PATH"], "")
    source = ROOT / "examples" / "kernels" / "softmax.cu"
    done = project.shapewise("compile", source, "--target", "sm_90", "--json", **unset)
    [variant] = json.loads(done.stdout)["variants"]
    assert (variant["kernel"], variant["assumptions"]) == ("softmax", "generic")
    assert variant["instructions"] > 0
