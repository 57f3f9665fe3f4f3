"""What CI makes of the CUDA compiler's report."""

import runpy
from pathlib import Path

faults = runpy.run_path(str(Path(__file__).parents[3] / ".ci/check_kernels.py"))["faults"]

# From nvcc 13.0, for sm_120.
IGNORED = (
    "ptxas info    : (C7506) Potential Performance Loss: 'setmaxnreg' ignored to maintain compatibility into "
    "'extern' call.\n"
)
KERNEL = """ptxas info    : Compiling entry function '_Z17persistent_kernel16PersistentLaunch' for 'sm_120a'
ptxas info    : Function properties for _Z17persistent_kernel16PersistentLaunch
    216 bytes stack frame, {} bytes spill stores, 1392 bytes spill loads
ptxas info    : Used 168 registers, used 2 barriers, 216 bytes cumulative stack size
"""


def test_a_warning_or_a_large_spill_is_a_fault_and_a_small_spill_is_not():
    assert faults(KERNEL.format(36)) == []
    assert faults(IGNORED + KERNEL.format(36)) == [IGNORED.strip()]
    assert faults(KERNEL.format(0) + KERNEL.format(1352)) == [
        "_Z17persistent_kernel16PersistentLaunch spills 216 bytes"
    ]
