"""`Policy`, and what it makes of observations."""

import numpy as np
import pytest

from ggml_flashrt.errors import UserError
from ggml_flashrt.policy import BadObservation, Policy
from ggml_flashrt.policy.checkpoint.convert import convert_checkpoint
from ggml_flashrt.policy.file import open_policy_file
from ggml_flashrt.policy.images import prepare_image
from ggml_flashrt.policy.inputs import Preparer
from ggml_flashrt.policy.observations import synthetic_observation
from ggml_flashrt.policy.robots import fit_robot

NOISE = np.random.default_rng(0).normal(size=(10, 32))
IMAGE, STATE = "observation/image", "observation/state"


@pytest.fixture(scope="module")
def policy(host, tiny_policy):
    with Policy(tiny_policy(), "libero", threads=1, build=host.flashrt) as libero:
        yield libero


@pytest.fixture
def observation(policy):
    return synthetic_observation(policy.file, policy.robot, 0)


def test_noise_is_fresh_unless_it_is_given(policy, observation):
    given, again, fresh, other = (policy.infer(observation, noise)["actions"] for noise in (NOISE, NOISE, None, None))
    assert (given.shape, given.dtype) == ((10, 7), np.float32)
    assert np.array_equal(given, again)
    assert not np.allclose(fresh, other)


def test_32_prompt_lengths_share_a_graph_and_no_request_leaves_a_trace(host, tiny_policy, observation):
    with Policy(tiny_policy(), "libero", threads=1, build=host.flashrt) as policy:
        for tokens in [*range(1, 201, 8), 32, 200, 1]:
            policy.network.nodes(2, tokens)
        assert policy.network.graphs_built == 7
        first = policy.infer(observation, NOISE)["actions"]
        longer = policy.infer(observation | {"prompt": observation["prompt"] + " up"}, NOISE)["actions"]
        nans = np.full((10, 32), np.nan, "f")
        for tokens in (32, 64, 96):
            assert np.isnan(policy.network.infer(np.zeros((2, 3, 112, 112), "f"), np.ones(tokens, "i"), nans)).all()
        assert not np.array_equal(first, longer)
        assert np.array_equal(first, policy.infer(observation, NOISE)["actions"])
        assert policy.network.graphs_built == 7


def test_other_forms_of_an_observation_give_the_same_actions(policy, observation):
    other = {
        IMAGE: observation[IMAGE].transpose(2, 0, 1) / np.float32(255),
        STATE: observation[STATE].tolist(),
        "prompt": np.array(f" {observation['prompt']}\r\n".replace(" the ", "_the_").encode()),
        "unused": None,
    }
    assert np.array_equal(*(policy.infer(each, NOISE)["actions"] for each in (observation, observation | other)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({IMAGE: np.zeros((8, 8, 4), np.uint8)}, "'observation/image' has the shape"),
        ({IMAGE: np.zeros((0, 8, 3), np.uint8)}, "has the shape"),
        ({IMAGE: np.zeros((5000, 1, 3), np.uint8)}, "at most 4096"),
        ({IMAGE: np.full((8, 8, 3), 255.0)}, "values from 255 to 255"),
        ({IMAGE: np.zeros((8, 8, 3), np.int64)}, "int64"),
        ({IMAGE: None}, "dtype object"),
        ({STATE: [0] * 7}, r"send the shape \(8,\)"),
        ({STATE: [[0], [0, 0]]}, "unequal"),
        ({STATE: [1e300] * 8}, "infinity"),
        ({STATE: np.full(8, np.inf, np.float16)}, "infinity"),
        ({"prompt": 7}, "prompt is of type int"),
        ({"prompt": b"\xff"}, "UTF-8"),
        ({"prompt": "\ud800"}, "UTF-8"),
        ({"prompt": "x" * 10_001}, "at most 10,000"),
    ],
)
def test_a_bad_observation_is_named(policy, observation, change, message):
    with pytest.raises(BadObservation, match=message):
        policy.infer(observation | change)


def test_noise_of_another_shape_is_refused(policy, observation):
    with pytest.raises(BadObservation, match="'noise' has the shape"):
        policy.infer(observation, NOISE[:, :7])


def test_a_file_that_is_no_sound_policy_is_refused(host, tiny_model, tiny_policy, tmp_path):
    data = tiny_policy().read_bytes()
    version = b"pi05.version\x04\x00\x00\x00"
    damaged = {
        "policy of version 2": data.replace(version + b"\x01", version + b"\x02"),
        "damaged policy settings": data.replace(b"pi05.processing", b"pi05.procession"),
        "time_mlp_in.weight is missing": data.replace(b"time_mlp_in.weight", b"time_mlp_in.wieght"),
        "cut off": data[:-100],
        "not a policy": tiny_model("llama").read_bytes(),
    }
    for message, content in damaged.items():
        (tmp_path / "bad.gguf").write_bytes(content)
        with pytest.raises(UserError, match=message):
            Policy(tmp_path / "bad.gguf", build=host.flashrt)


def test_a_closed_policy_refuses_to_run(host, policy, observation):
    with Policy(policy.file.path, "libero", build=host.flashrt) as closed:
        closed.close()
    with pytest.raises(ValueError, match="closed"):
        closed.infer(observation)


def test_a_process_cannot_mix_the_two_builds(host, policy):
    with pytest.raises(RuntimeError, match="another ggml"):
        Policy(policy.file.path, build=host.stock)


@pytest.mark.parametrize("size", [(224, 224), (480, 640), (97, 61), (100, 224)])
def test_openpi_checkpoints_get_the_pixels_of_openpis_resizing(openpi_client, size):
    image = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    wanted = openpi_client("image_tools").resize_with_pad(image, 224, 224) / 255 * 2 - 1
    assert prepare_image(image, 224, "openpi").transpose(1, 2, 0) == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("plain", "Task: go on, State: -1 0 127 255" + " 63" * 10 + ";\nAction: "),
        ("padded", "Task: go on, State: -1 0 127 255" + " 63" * 10 + " 128" * 18 + ";\nAction: "),
        ("none", "go on\n"),
    ],
)
def test_the_prompt_has_the_state_in_the_trained_form(openpi_checkpoint, sentencepiece_model, tmp_path, form, text):
    convert_checkpoint(openpi_checkpoint, tmp_path / "out.gguf", state_form=form)
    file = open_policy_file(tmp_path / "out.gguf")
    robot = fit_robot(file, None)
    observation = synthetic_observation(file, robot, 0) | {"prompt": "go_on", "state": [-3, -2, 2, 9] + [0] * 10}
    tokens = Preparer(file, robot, 4).prepare(observation).tokens.tolist()
    tokenizer = pytest.importorskip("sentencepiece").SentencePieceProcessor(model_proto=sentencepiece_model)
    assert (tokens[0], tokenizer.decode(tokens[1:])) == (2, text)


def test_openpis_aloha_moves_its_joints_from_where_they_are(host, openpi_checkpoint, tmp_path, monkeypatch):
    convert_checkpoint(openpi_checkpoint, tmp_path / "out.gguf", state_form="plain")
    with pytest.raises(UserError, match="14 state values, but libero has 8"):
        Policy(tmp_path / "out.gguf", "libero", build=host.flashrt)
    with Policy(tmp_path / "out.gguf", "aloha", threads=1, build=host.flashrt) as policy:
        monkeypatch.setattr(policy.network, "infer", lambda *_: np.full((4, 32), -0.25, "f"))  # 1, unnormalised
        state = np.linspace(0.1, 0.9, 14)
        actions = policy.infer(synthetic_observation(policy.file, policy.robot, 0) | {"state": state})["actions"]
    for arm in (0, 7):
        assert actions[0, arm : arm + 6] - state[arm : arm + 6] == pytest.approx([1, -1, -1, 1, 1, 1], abs=1e-5)
        assert actions[0, arm + 6] == pytest.approx((1 + 0.5476 + 0.6213) / (1.491 + 0.6213))
