"""The folded graph, a policy's FP8 scales and their cache, and the windows that they reach."""

import ctypes
import json
import os
import shutil
from itertools import count

import numpy as np
import pytest

from ggml_flashrt.calibration import measure, store
from ggml_flashrt.calibration.fidelity import FP8_TO_MODEL, TARGET_COSINE
from ggml_flashrt.calibration.spec import TensorSpec
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.policy import BadObservation, Policy
from ggml_flashrt.policy.file import open_policy_file, read_weight
from ggml_flashrt.policy.gates import match_nodes
from ggml_flashrt.policy.judge import cosines
from ggml_flashrt.policy.library import FOLDED_SWITCHES, Form, Network
from ggml_flashrt.policy.observations import blank_observation, synthetic_observation
from ggml_flashrt.policy.trials import Trial
from ggml_flashrt.policy.wire import pack

NOISE = np.random.default_rng(0).normal(size=(10, 32))
DOWN = "expert.layers.1.mlp.down_proj.weight"


@pytest.fixture
def open_policy(host, tiny_policy, tmp_path):
    def opened(path=None, **options):
        return Policy(
            path or tiny_policy(), "libero", threads=1, build=host.flashrt, folder=tmp_path / "scales", **options
        )

    return opened


def frame(policy, seed):
    return synthetic_observation(policy.file, policy.robot, seed)


def act(policy, seed=9):
    return policy.infer(frame(policy, seed), NOISE)["actions"]


@pytest.mark.parametrize(("kind", "bound"), [("F32", 1e-4), ("BF16", 0.05), ("NVFP4", 0.2)])
def test_folding_changes_only_the_rounding(host, open_policy, tiny_policy, kind, bound):
    with open_policy(tiny_policy(kind)) as plain, open_policy(tiny_policy(kind), fold=True) as folded:
        assert 0 < np.abs(act(plain) - act(folded)).max() < (max(bound, 0.05) if host.devices else bound)


def test_the_maxima_are_those_of_each_products_input_over_all_steps(host, tiny_policy):
    """The probe's callback sees every product on its own."""
    (inputs,) = Trial(open_policy_file(tiny_policy()), 1, "libero").inputs
    network, log = Network(host.flashrt, tiny_policy(), threads=1), measure._Log((measure._Entry * 999)(), 999)
    callback = ctypes.cast(Probe(host.probe).library.frt_watch_amax, ctypes.c_void_p)
    network.restart(Form(folded=True, measures=True, callback=callback, state=ctypes.addressof(log)))
    network.infer(inputs.pixels, inputs.tokens, inputs.noise)
    seen = {}
    for entry in log.entries[: log.count]:
        if entry.weight.startswith((b"prefix.", b"expert.")):
            seen.setdefault(entry.weight.decode(), []).append(entry.amax)
    assert (len(seen), len(set(seen[DOWN]))) == (7 + 2 + 2 * 7, 10)
    assert network.input_maxima() == {name: max(steps) for name, steps in seen.items()}
    network.close()


def test_scales_are_the_percentile_of_the_frames_and_leave_a_plain_policy_as_it_was(open_policy):
    with open_policy() as policy:
        before = act(policy)
        with pytest.raises(UserError, match="no scales yet"):
            _ = policy.precision_spec
        largest = policy.calibrate([frame(policy, seed) for seed in range(3)], 100, keep=0)
        middle = policy.calibrate((frame(policy, seed) for seed in count()), 50, max_samples=3, keep=0)
        scale = middle.activation_scales[DOWN]
        assert scale < largest.activation_scales[DOWN] < 2 * scale
        assert policy.precision_spec[f"{DOWN}:input"] == TensorSpec("F8_E4M3", scale, "percentile", 3, 50)
        assert policy.precision_spec[DOWN].scale == np.abs(read_weight(policy.file, DOWN)).max() / np.float32(448)
        assert sum(middle.saturated.values()) > sum(largest.saturated.values())
        assert np.array_equal(before, act(policy))


def test_the_cache_is_keyed_by_checkpoint_and_prefix_length(open_policy, tiny_policy):
    with open_policy() as policy:
        first, path = policy.calibrate(frame(policy, 0), keep=0), policy.calibrator.path
        assert path.name == f"{store.checkpoint_hash(policy.file.model)}_Se{2 * 64 + 200}.json"
        assert policy.calibrate([frame(policy, 0)], keep=0) == first and policy.calibrator.from_cache
        assert policy.calibrate([frame(policy, 4)], keep=0) != first and not policy.calibrator.from_cache
    for options in ({"cameras": ["one"]}, {"max_tokens": 20}, {"path": tiny_policy("F16")}):
        with open_policy(**options) as other:
            assert other.calibrator.path != path
    with pytest.raises(UserError, match=r"another model; run `ggml-flashrt policy calibrate"):
        open_policy(tiny_policy("F16"), fp8=path)


def test_zero_images_serve_until_the_first_real_observation(open_policy):
    with open_policy(fp8=True) as policy:
        blank, path = policy.calibrator.calibration, policy.calibrator.path
    with open_policy(fp8=path) as pinned:
        with_blank_scales = act(pinned)
    with open_policy(fp8=True) as policy:
        policy.warm_up(frame(policy, 1))
        policy.infer(blank_observation(policy.file, policy.robot, "close it"))
        with pytest.raises(BadObservation):
            policy.infer({})
        assert store.read(path) == blank
        first, real = act(policy), store.read(path)
        assert real.activation_scales[DOWN] != blank.activation_scales[DOWN]
        assert not np.array_equal(first, with_blank_scales)
    with open_policy(fp8=True) as later, open_policy() as plain:
        act(later, 2)
        assert np.array_equal(act(later), first) and store.read(path) == real
        assert 0.995 < min(cosines(*(it.network.infer(*inputs_of(plain))[:, :7] for it in (later, plain)))) < 0.99999


def test_the_first_observation_does_not_replace_scales_that_came_meanwhile(open_policy):
    with open_policy(fp8=True) as waiting, open_policy(fp8=True) as other:
        made = other.calibrate([frame(other, seed) for seed in range(2)], 100)
        assert np.array_equal(act(waiting), act(other))
        assert store.read(waiting.calibrator.path) == made


def inputs_of(policy):
    (inputs,) = Trial(policy.file, 1, "libero", skipped=9).inputs
    return inputs.pixels, inputs.tokens, inputs.noise


def test_a_product_that_spoils_the_actions_stays_in_16_bits(open_policy, tiny_policy, tmp_path):
    """One huge weight, which meets only zeros, takes the whole range of E4M3 from the rest of its matrix."""
    path = shutil.copy(tiny_policy(), tmp_path / "spoilt.gguf")
    tensors = {tensor.name: tensor for tensor in open_policy_file(path).model.tensors}
    spoiler, up = tensors["prefix.layers.0.mlp.down_proj.weight"], tensors["prefix.layers.0.mlp.up_proj.weight"]
    np.memmap(path, np.uint16, "r+", up.offset, up.shape[0])[:] = 0
    np.memmap(path, np.uint16, "r+", spoiler.offset, 1)[:] = np.float32(1e9).view(np.uint32) >> 16
    with open_policy(path) as policy:
        held_out = [frame(policy, seed) for seed in range(4, 8)]
        chosen, all_in = (policy.calibrate(frame(policy, 0), held_out=held_out, keep=keep) for keep in (None, 0))
    assert spoiler.name in chosen.kept_in_16_bits and chosen.fp8_share > 0.5
    assert (
        all_in.fidelity[FP8_TO_MODEL].least_cosine < 0.99 < TARGET_COSINE < chosen.fidelity[FP8_TO_MODEL].least_cosine
    )


@pytest.mark.parametrize(
    ("observations", "cause"), [([], "no observations"), ([{"prompt": "go"}], "observation 1: .*lacks"), ([7], "a map")]
)
def test_bad_observations_leave_the_scales_in_use(open_policy, observations, cause):
    with open_policy(fp8=True) as policy:
        before, stored = act(policy), policy.calibrator.path.read_bytes()
        with pytest.raises(UserError, match=cause):
            policy.calibrate(observations)
        assert np.array_equal(before, act(policy)) and policy.calibrator.path.read_bytes() == stored


def products_by_window(host, path, chunk, folded, **switches):
    """On a made-up H100: the counts, and the prefix's and the expert's products that are left to stock."""
    network = Network(host.flashrt, path, chunk, threads=1, cpu=True)
    network.restart(Form(folded=folded))
    matching = match_nodes(Rig(host, switches), network.nodes(2, 200))
    network.close()
    parts = [f"{tower}.{part}" for tower in ("prefix", "expert") for part in ("qkv", "out", "ffn")]
    return matching.counts(), [node.op for node in matching.left_to_stock() if node.name in parts]


@pytest.mark.parametrize(("kind", "chunk"), [("BF16", 10), ("BF16", 50), ("NVFP4", 50)])
def test_the_file_puts_every_product_in_an_fp8_window(host, open_policy, tiny_policy, kind, chunk):
    with open_policy(tiny_policy(kind)) as policy:
        policy.calibrate(keep=0)
    switches = {"FRT_FP8": str(policy.calibrator.path), **FOLDED_SWITCHES}
    counts, left = products_by_window(host, tiny_policy(kind), chunk, True, **switches)
    wanted = {"f_qkv": 22, "f_qkrope": 22, "f_oproj": 1, "f_matmul": 20, "f_denseffn": 21}
    assert ({name: found for name, found in counts.items() if name.startswith("f_")}, left) == (wanted, [])


@pytest.mark.parametrize(("kind", "chunk"), [("BF16", 10), ("BF16", 50), ("NVFP4", 50)])
def test_folded_or_not_the_experts_norms_rope_and_stores_join_its_products(host, tiny_policy, kind, chunk):
    plain, folded = (products_by_window(host, tiny_policy(kind), chunk, it) for it in (False, True))
    assert plain == folded
    counts, left = plain
    assert (counts["b_qkrope"], counts["b_attn"], left) == (20, 20, [])


@pytest.mark.parametrize(("own", "folded"), [(None, "2"), ("129", "129")])
def test_a_folded_restart_sets_its_switch_for_that_moment_unless_the_user_has(
    host, tiny_policy, monkeypatch, own, folded
):
    network, seen, switch = Network(host.flashrt, tiny_policy(), threads=1, cpu=True), [], "FRT_FP8_MIN_TOKENS"
    monkeypatch.setenv(switch, own) if own else monkeypatch.delenv(switch, raising=False)
    monkeypatch.setattr(network._library, "frt_policy_restart", lambda *_: not seen.append(os.environ.get(switch)))
    for is_folded in (True, False):
        network.restart(Form(folded=is_folded))
    assert seen == [folded, own]


def test_the_command_takes_recorded_messages_and_holds_the_rest_out(run, tiny_policy, tmp_path):
    trial = Trial(open_policy_file(tiny_policy()), 3, "libero")
    (tmp_path / "frames").write_bytes(b"".join(pack(observation) for observation, _noise in trial.cases))
    line = ("ggml-flashrt", "policy", "calibrate", "-m", tiny_policy(), "--robot", "libero", "-t", 1, "-n", 2)
    done = run(*line, "--observations", tmp_path / "frames", "--folder", tmp_path / "scales", "--keep", 1)
    assert "from 2 frames\nIn FP8: 0 weights" in done.stdout and "on 1 frame held out" in done.stdout
    assert "  expert gate and up of layers 0, 1\n" in done.stdout


def test_serving_in_fp8_is_refused_on_stock(run, tiny_policy):
    done = run("ggml-flashrt", "policy", "serve", "-m", tiny_policy(), "--fp8", "--stock")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "need a Hopper GPU" in done.stderr


def test_compare_runs_fp8_on_either_side_of_bf16(run, host, tiny_policy, tmp_path):
    line = ("ggml-flashrt", "policy", "compare", "-m", tiny_policy(), "--robot", "libero", "--count", 4, "-t", 1)
    line += ("--no-reference", "--warm-ups", 0, "--runs", 2, "--tokens", 20, "--json", tmp_path / "out.json")
    done = run(*line, "--fp8", "--also", tiny_policy("NVFP4"))
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    _stock, first, fallback, second, nvfp4 = report["legs"]
    assert report["tokens"] == [20] * 4 and np.shape(first["actions"]) == (4, 10, 7)
    assert first["actions"] == second["actions"] != fallback["actions"]
    assert min(nvfp4["cosines"]) < TARGET_COSINE < min(first["cosines"]) < min(fallback["cosines"])
    assert ("f_denseffn" in first["fired"], "f_denseffn" in fallback["fired"]) == (host.on_hopper, False)
