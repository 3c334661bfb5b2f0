"""The checks themselves, on the real windows."""

import pytest

from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.published import PUBLISHED

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("host")]


@pytest.mark.parametrize("preset", [name for name in PRESETS if name.endswith("-tiny")])
def test_logits_have_stocks_bits(run, tiny_model, preset):
    cases = ("--case", "decode", "--case", "decode-unified", "--case", "small-ub4")
    done = run("logit_identity.py", "-m", tiny_model(preset), *cases, "--bisect")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "qkv=" in done.stdout


@pytest.mark.parametrize("preset", PUBLISHED)
def test_published_kinds_of_file_have_stocks_bits(run, tiny_model, preset):
    done = run("logit_identity.py", "-m", tiny_model(preset), "--quick", "--bisect")
    assert done.returncode == 0, done.stdout + done.stderr


def test_operators_match_the_cpu(run):
    done = run("backend_ops.py", "--quick")
    assert done.returncode == 0, done.stdout + done.stderr
