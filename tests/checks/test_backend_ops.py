import subprocess

import pytest

from ggml_flashrt.checks.backend_ops import read_cases

OK = "  MUL_MAT(type_a=nvfp4,m=16,n=1): \x1b[1;32mOK\x1b[0m\n"
FAIL = "[MUL_MAT] ERR = 0.1 > 0.0005   MUL_MAT(type_a=nvfp4,m=16,n=2): \x1b[1;31mFAIL\x1b[0m\n"
UNSUPPORTED = "  MUL_MAT(type_a=nvfp4,type_b=f16): not supported [CUDA0] \n"
FIRED = "frt-stats matvec fired=1\nfrt-stats matvec_id fired=1\n"
GOOD = (OK + UNSUPPORTED, FIRED, 0)
PROGRAM = """
out, err, status = {uncached!r} if "GGML_CUDA_FLASHRT_NO_CACHE" in os.environ else {cached!r}
print(out)
print(err if "FRT_STATS" in os.environ else "", file=sys.stderr)
sys.exit(status)
"""


@pytest.mark.parametrize(
    ("cached", "uncached", "status", "message"),
    [
        (GOOD, GOOD, 0, "PASSED"),
        ((OK + FAIL, FIRED, 1), GOOD, 1, "failed MUL_MAT(type_a=nvfp4,m=16,n=2)"),
        (GOOD, (OK + FAIL, FIRED, 1), 1, "failed MUL_MAT(type_a=nvfp4,m=16,n=2)"),
        ((OK, "frt-stats matvec fired=1\nfrt-stats matvec_id fired=0", 0), GOOD, 1, "matvec_id took no case"),
        ((UNSUPPORTED, FIRED, 0), GOOD, 1, "no NVFP4 case ran"),
        ((OK, FIRED + "CUDA error: planted", 134), GOOD, 1, "ended early: CUDA error: planted"),
    ],
)
def test_planted_faults(faulty, write_program, run, cached, uncached, status, message):
    write_program(faulty.flashrt / "test-backend-ops", PROGRAM.format(cached=cached, uncached=uncached))
    done = run("backend_ops.py")
    assert done.returncode == status
    assert message in done.stdout


def test_the_real_programs_cases_are_all_read(host):
    command = [host.flashrt / "test-backend-ops", "test", "-b", "CPU", "-o", "MUL_MAT", "-p", "nvfp4.*m=16,"]
    output = subprocess.check_output(command, text=True)
    passed = sum(passed for _, passed in read_cases(output))
    assert passed > 0
    assert f" {passed}/{passed} tests passed" in output
