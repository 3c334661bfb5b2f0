"""The policy's gates, `policy judge` and `policy compare`."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from ggml_flashrt import layout
from ggml_flashrt.documents import read_document, write_document
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.policy import Policy
from ggml_flashrt.policy.file import open_policy_file
from ggml_flashrt.policy.gates import policy_gates
from ggml_flashrt.policy.golden import KIND, ActionGolden, check_golden, update_golden
from ggml_flashrt.policy.judge import LEAST_COSINE, cosines
from ggml_flashrt.policy.observations import synthetic_observation
from ggml_flashrt.policy.trials import Outcome, Trial
from ggml_flashrt.policy.wire import pack

BINDINGS = layout.PROJECT / "bindings"
GREEN = {"pins pi05": [], "manifest pi05": []}
QUICK = ("--robot", "libero", "--count", 2, "-t", 1)


def gates(host, bindings, goldens, e2e=False, update=False, required=True, **settings):
    found = policy_gates(Rig(host, settings), bindings, goldens, None, e2e=e2e, update=update, required=required)
    return {name: list(problems) for name, problems in found}


@pytest.fixture(scope="module")
def recorded(host, tmp_path_factory):
    """A folder of goldens. Recording them also checks them, in another process."""
    folder = tmp_path_factory.mktemp("goldens")
    assert gates(host, BINDINGS, folder, e2e=True, update=True) == GREEN | {"e2e pi05": []}
    return folder


@pytest.mark.parametrize(
    ("old", "new", "gate", "problem"),
    [
        ("interface: 2", "interface: 3", "pins", "interface: pinned as 3, but found 2"),
        ("{BF16: ", "{BF16: a", "pins", "graphs: pinned as"),
        (", REPEAT *.mask: 2", "", "manifest", "unmapped nodes: 2"),
        ("[p_oproj]", "[p_oproj, lmhead]", "manifest", "lmhead never fires"),
    ],
)
def test_a_changed_binding_is_red_and_records_no_golden(host, tmp_path, old, new, gate, problem):
    (tmp_path / "policy").mkdir()
    (tmp_path / "policy/pi05.yaml").write_text((BINDINGS / "policy/pi05.yaml").read_text().replace(old, new))
    found = gates(host, tmp_path, tmp_path / "goldens", e2e=True, update=True)
    assert problem in found.pop(f"{gate} pi05")[0]
    assert list(found.values()) == [[]]
    assert not (tmp_path / "goldens").exists()


def test_a_window_that_is_switched_off_is_red(host, tmp_path):
    assert "p_oproj never fires" in gates(host, BINDINGS, tmp_path, GGML_FLASHRT_NO_P_OPROJ="1")["manifest pi05"][0]


def test_a_missing_golden_never_passes(host, tmp_path, capsys):
    assert gates(host, BINDINGS, tmp_path, e2e=True, required=False) == GREEN
    assert "not run  e2e pi05" in capsys.readouterr().out
    with pytest.raises(UserError, match="--update-golden"):
        gates(host, BINDINGS, tmp_path, e2e=True)


def test_one_changed_bit_is_red(host, recorded, tiny_policy, tmp_path):
    path = shutil.copy(next(recorded.glob("policy/*bf16*")), tmp_path / "golden.yaml")
    golden = read_document(path, KIND, ActionGolden)
    actions = np.array(golden.actions, np.float32)
    actions.view(np.uint32)[7, 3] ^= 1
    write_document(path, KIND, replace(golden, actions=actions.tolist(), fired=["lmhead"]))
    bit, window = check_golden(Rig(host), open_policy_file(tiny_policy()), path)
    assert bit.startswith("step 7, dimension 3: the action is")
    assert window == "BF16: lmhead never fired"
    with pytest.raises(UserError, match="model_sha256"):
        list(check_golden(Rig(host), open_policy_file(tiny_policy("F16")), path))


@pytest.mark.parametrize(
    ("error", "fired", "written"), [(1e-6, {}, False), (1e-6, {"b_matmul": 1}, True), (1, {"b_matmul": 1}, False)]
)
def test_a_golden_needs_stocks_bits_or_a_window_and_closeness(
    host, tiny_policy, tmp_path, monkeypatch, error, fired, written
):
    stock = np.linspace(-1, 1, 70, dtype="f").reshape(1, 10, 7)
    outcomes = {
        host.stock: Outcome(stock, stock, [], {}),
        host.flashrt: Outcome(stock + error, stock + error, [], fired),
    }
    monkeypatch.setattr(Trial, "run", lambda _trial, _rig, build: outcomes[build])
    problems = list(update_golden(Rig(host), open_policy_file(tiny_policy()), tmp_path / "golden.yaml"))
    assert (not problems, (tmp_path / "golden.yaml").exists()) == (written, written)


def test_cosines_are_those_of_each_dimension():
    reference = np.array([[[1, 1, 1, 1], [0, 1, 1, 1]]])
    assert cosines(np.array([[[1, -2, 0, np.nan], [1, -2, 0, 1]]]), reference) == pytest.approx([0.5**0.5, -1, 0, 0])


def test_the_least_cosine_notices_another_image(host, tiny_policy):
    with Policy(tiny_policy(), "libero", threads=1, build=host.flashrt) as policy:
        one, other = Trial(policy.file, 2, "libero").inputs
        actions = [policy.network.infer(pixels, one.tokens, one.noise) for pixels in (one.pixels, other.pixels)]
    assert np.median(cosines(*actions)) < LEAST_COSINE


def test_the_judge_scores_nvfp4_on_recorded_observations(run, tiny_policy, tmp_path):
    trial = Trial(open_policy_file(tiny_policy()), 1, "libero")
    messages = b"".join(pack(synthetic_observation(trial.file, trial.robot, seed)) for seed in (5, 6))
    (tmp_path / "frames").write_bytes(messages)
    judge = (
        "ggml-flashrt",
        "policy",
        "judge",
        "-m",
        tiny_policy("NVFP4"),
        *QUICK,
        "--observations",
        tmp_path / "frames",
    )
    done = run(*judge, "--against", tiny_policy(), "--json", tmp_path / "judge.json")
    found = json.loads((tmp_path / "judge.json").read_text())["cosines"]
    assert (done.returncode, len(found)) == (1, 7)
    assert 0.8 < min(found) < LEAST_COSINE

    assert "is quantized" in run(*judge, "--against", tiny_policy("NVFP4")).stderr
    (tmp_path / "frames").write_bytes(messages[:-5])
    cut = run(*judge, "--against", tiny_policy())
    assert cut.returncode == 2
    assert "cut off" in cut.stderr


def test_compare_times_stock_beside_pytorch(run, tiny_policy, tmp_path):
    pytest.importorskip("torch", reason="needs the `hf` extra")
    options = ("--warm-ups", 0, "--runs", 2, "--json", tmp_path / "compare.json")
    done = run("ggml-flashrt", "policy", "compare", "-m", tiny_policy(), *QUICK, *options)
    assert done.returncode == 0, done.stderr
    reference, stock, flashrt, _again = json.loads((tmp_path / "compare.json").read_text())["legs"]
    assert reference["name"].startswith("PyTorch")
    for leg in (reference, stock, flashrt):
        assert f"{np.median(leg['milliseconds']):.1f}" in next(
            it for it in done.stdout.splitlines() if leg["name"] in it
        )
    assert LEAST_COSINE < min(stock["cosines"] + flashrt["cosines"]) < 1
