import pickle
import sys

import pytest

from shapewise import Error, Target


def test_capabilities_reach_python():
    hopper, cdna4 = Target("sm_90a"), Target("gfx950")
    assert (hopper.backend, hopper.compute_capability, hopper.lds_bytes) == ("cuda", (9, 0), None)
    assert hopper.is_hopper and hopper.supports_warp_specialization and not hopper.is_blackwell
    assert hopper.supports_tma() and not hopper.supports_tma((12, 1))
    assert hopper.supports_tma((12, 1), by_value_only=True)
    assert (cdna4.backend, cdna4.lds_bytes, cdna4.warp_size) == ("hip", 163_840, 64)
    assert cdna4.is_cdna4 and cdna4.tma_element_types == []


def test_a_target_is_a_value():
    assert {Target("SM90"), pickle.loads(pickle.dumps(Target("sm_90")))} == {Target("sm_90")}
    assert (str(Target("SM90")), repr(Target("xpu"))) == ("sm_90", "Target('xpu')")
    with pytest.raises(Error, match="`h100`: it is unknown"):
        Target("h100")


def test_detection_needs_neither_pytorch_nor_a_gpu(project):
    program = """
import sys, shapewise
try:
    print(shapewise.Target.detect())
except shapewise.Error as error:
    print(error)
assert not {"torch", "triton"} & set(sys.modules)
"""
    answer = project.execute(sys.executable, "-c", program).stdout.strip()
    assert answer.startswith("no GPU was found: ") or str(Target(answer)) == answer
