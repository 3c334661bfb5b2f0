"""`policy serve`, with the unchanged openpi-client."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

import msgpack
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from ggml_flashrt.calibration import store
from ggml_flashrt.host.stats import STATS_ON, fire_counts
from ggml_flashrt.policy.file import open_policy_file
from ggml_flashrt.policy.wire import pack, unpack

KEY = "open sesame"
PICTURE = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
LIBERO = {
    "observation/image": PICTURE,
    "observation/wrist_image": PICTURE,
    "observation/state": np.zeros(8),
    "prompt": "go",
}
DROID = {
    "observation/exterior_image_1_left": PICTURE,
    "observation/wrist_image_left": PICTURE[:180],
    "observation/joint_position": np.zeros(7),
    "observation/gripper_position": np.float32(0.5),
    "prompt": "open the drawer",
}
ALOHA = {
    "images": {f"cam_{name}": PICTURE.transpose(2, 0, 1) for name in ("high", "low", "left_wrist", "right_wrist")},
    "state": np.ones(14),
    "prompt": "fold it",
}


@pytest.fixture(scope="module")
def serving(host, command_line):
    @contextmanager
    def serve(model, *options, windows=()):
        """Yields the port. `windows` must have fired by the end."""
        words = command_line("ggml-flashrt", "policy", "serve", "-m", model, "--port", 0, "-t", 1, *options)
        environment = os.environ | STATS_ON | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with subprocess.Popen(words, env=environment, stderr=subprocess.PIPE, text=True) as server:
            try:
                log = ""
                while not (found := re.search(r"Listening on ws://127\.0\.0\.1:(\d+)", log)):
                    line = server.stderr.readline()
                    assert line, log
                    log += line
                yield int(found[1])
            finally:
                server.terminate()
            log = server.stderr.read()
        assert "Traceback" not in log and set(windows) <= set(fire_counts(log))
        assert server.returncode == 0

    return serve


@pytest.fixture(scope="module")
def port(serving, tiny_policy):
    with serving(tiny_policy(), "--robot", "libero", "--api-key", KEY, "--max-message", 1) as number:
        yield number


@pytest.fixture
def client(openpi_client):
    made = []

    def open_client(port, key=KEY):
        made.append(openpi_client("websocket_client_policy").WebsocketClientPolicy("127.0.0.1", port, key))
        return made[-1]

    yield open_client
    for each in made:
        each._ws.close()


def check_answer(answer, shape):
    assert answer["actions"].shape == shape
    assert np.isfinite(answer["actions"]).all()
    assert answer["server_timing"]["infer_ms"] >= answer["policy_timing"]["infer_ms"] > 0


def test_several_libero_clients_are_served(client, port):
    clients = [client(port) for _ in range(3)]
    assert clients[0].get_server_metadata()["actions"] == [10, 7]
    with ThreadPoolExecutor(3) as threads:
        for answers in threads.map(lambda each: [each.infer(LIBERO) for _ in range(2)], clients):
            check_answer(answers[1], (10, 7))


@pytest.mark.parametrize(
    ("robot", "observation", "shape", "options"),
    [("droid", DROID, (15, 8), ["--stock"]), ("aloha", ALOHA, (50, 14), [])],
)
def test_the_other_robots(serving, client, tiny_policy, robot, observation, shape, options):
    with serving(tiny_policy(), "--robot", robot, "--chunk", shape[0], *options) as port:
        check_answer(client(port, None).infer(observation), shape)


@pytest.mark.gpu
def test_fp8_is_served_and_takes_its_scales_from_the_first_observation(
    hopper, serving, tiny_policy, tmp_path, monkeypatch
):
    monkeypatch.setenv(store.FOLDER_VARIABLE, str(tmp_path))
    with (
        serving(tiny_policy(), "--robot", "libero", "--fp8", windows=["f_qkv", "f_denseffn"]) as port,
        connect(f"ws://127.0.0.1:{port}") as connection,
    ):
        (path,) = tmp_path.glob("*.json")
        blank = store.read(path)
        connection.recv()
        for _ in range(2):
            connection.send(pack(LIBERO))
            check_answer(unpack(connection.recv()), (10, 7))
    assert store.read(path).activation_scales != blank.activation_scales


@pytest.mark.parametrize("key", [None, "open", "öpen"])
def test_a_wrong_key_is_refused(client, port, key):
    with pytest.raises(InvalidStatus, match="401"):
        client(port, key)


def test_health_needs_no_key(port):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", "/healthz")
    assert connection.getresponse().status == 200
    connection.close()


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({key: value for key, value in LIBERO.items() if "wrist" not in key}, "lacks 'observation/wrist_image'"),
        (LIBERO | {"observation/state": np.zeros((2, 4))}, r"'observation/state' has the shape \(2, 4\)"),
        (LIBERO | {"observation/state": np.full(8, np.nan)}, "'observation/state' holds a NaN"),
        (
            LIBERO | {"observation/state": {b"__ndarray__": True, b"data": bytes(64), b"dtype": "|O", b"shape": [8]}},
            "'observation/state' has the dtype object",
        ),
        (
            LIBERO | {"observation/image": {b"__ndarray__": True, b"data": b"", b"dtype": "|u1", b"shape": [9, 9, 3]}},
            "'observation/image' is a damaged array",
        ),
        ([1, 2], "is a list"),
    ],
)
def test_a_bad_observation_is_named_and_the_server_goes_on(client, port, observation, message):
    bystander = client(port)
    with pytest.raises(RuntimeError, match=message):
        client(port).infer(observation)
    check_answer(bystander.infer(LIBERO), (10, 7))


@pytest.mark.parametrize("side", [700, 3000])
def test_an_oversized_message_is_named_and_the_server_goes_on(client, port, side):
    with pytest.raises(ConnectionClosedError, match=r"received 1009 \(message too big\).*1048576 bytes"):
        client(port).infer(LIBERO | {"observation/image": np.zeros((side, side, 3), np.uint8)})
    check_answer(client(port).infer(LIBERO), (10, 7))


@pytest.mark.parametrize(
    ("frame", "message"), [("{}", "text frame"), (b"\xc1", "not valid msgpack"), (msgpack.packb([0] * 5000), "exceeds")]
)
def test_an_error_is_a_text_frame_and_then_close_1011(port, frame, message):
    with connect(f"ws://127.0.0.1:{port}", additional_headers={"Authorization": f"Api-Key {KEY}"}) as connection:
        connection.recv()
        connection.send(frame)
        assert message in connection.recv()
        with pytest.raises(ConnectionClosedError, match="received 1011"):
            connection.recv()


def test_actions_that_are_not_finite_are_never_sent(serving, client, tiny_policy, tmp_path):
    """Only prompts with a Z read the spoilt embedding, so the server's warm-up passes."""
    file = open_policy_file(tiny_policy())
    (embeddings,) = (tensor for tensor in file.model.tensors if "embed_tokens" in tensor.name)
    data = bytearray(file.path.read_bytes())
    start = embeddings.offset + (3 + ord("Z")) * embeddings.shape[0] * 2
    data[start : start + 2] = b"\xc0\x7f"
    (tmp_path / "spoilt.gguf").write_bytes(data)
    with serving(tmp_path / "spoilt.gguf", "--robot", "libero") as port:
        with pytest.raises(RuntimeError, match="not finite"):
            client(port).infer(LIBERO | {"prompt": "Z"})
        check_answer(client(port).infer(LIBERO), (10, 7))


def test_a_taken_port_and_an_empty_key_are_refused(run, tiny_policy, port):
    for options, message in ((["--port", port], "cannot listen"), (["--api-key", ""], "--api-key is empty")):
        done = run("ggml-flashrt", "policy", "serve", "-m", tiny_policy(), "-t", 1, *options)
        assert done.returncode == 2
        assert message in done.stderr.splitlines()[-1]
