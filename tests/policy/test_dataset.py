"""Choosing and reading the frames of a LeRobot data set."""

import io
import json
from collections import Counter

import numpy as np
import pytest

from ggml_flashrt.errors import UserError
from ggml_flashrt.policy.dataset import DataSet
from ggml_flashrt.policy.file import open_policy_file
from ggml_flashrt.policy.robots import fit_robot

av, arrow, parquet, pillow = map(pytest.importorskip, ("av", "pyarrow", "pyarrow.parquet", "PIL.Image"))

FPS = 30
LENGTHS = (12, 8, 12, 10, 12, 12)
VIDEO, STILL = "observation.images.image", "observation.images.wrist_image"
TASKS = ("close it", "put the café's cup down")
PATHS = {
    "v2.1": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    "v3.0": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}


def picture(episode, position):
    """Its colour tells which frame it is."""
    return np.full((32, 48, 3), (20 + 40 * episode, 20 + 18 * position, 128), np.uint8)


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_frames(table, video, episodes):
    frames = [(episode, position) for episode in episodes for position in range(LENGTHS[episode])]
    rows = []
    with av.open(str(made(video)), "w") as out:
        stream = out.add_stream("libx264", FPS, {"g": "5"}, width=48, height=32)
        for episode, position in frames:
            out.mux(stream.encode(av.VideoFrame.from_ndarray(picture(episode, position))))
            pillow.fromarray(picture(episode, position)).save(png := io.BytesIO(), "PNG")
            place = {"episode_index": episode, "frame_index": position, "timestamp": np.float32(position / FPS)}
            state = [episode, position, *[0.5] * 6]
            rows.append(
                place | {"task_index": episode % 2, "observation.state": state, STILL: {"bytes": png.getvalue()}}
            )
        out.mux(stream.encode())
    parquet.write_table(arrow.Table.from_pylist(rows), made(table))


def write_data_set(root, version):
    data, video = PATHS[version]
    features = {VIDEO: {"dtype": "video"}, STILL: {"dtype": "image"}, "observation.state": {"dtype": "float32"}}
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 4, "data_path": data, "video_path": video}
    made(root / "meta/info.json").write_text(json.dumps(info | {"features": features}, indent=4))
    episodes = [{"episode_index": index, "length": length} for index, length in enumerate(LENGTHS)]
    if version == "v2.1":
        tasks = [{"task_index": index, "task": task} for index, task in enumerate(TASKS)]
        for name, records in (("episodes", episodes), ("tasks", tasks)):
            (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        for index in range(len(LENGTHS)):
            place = {"episode_index": index, "episode_chunk": index // 4, "video_key": VIDEO}
            write_frames(root / data.format(**place), root / video.format(**place), [index])
        return root
    for file, members in enumerate((range(3), range(3, 6))):
        place = {"chunk_index": 0, "file_index": file}
        write_frames(root / data.format(**place), root / video.format(video_key=VIDEO, **place), members)
        for index in members:
            episodes[index] |= {
                f"{start}/{key}": it for start in ("data", f"videos/{VIDEO}") for key, it in place.items()
            }
            episodes[index][f"videos/{VIDEO}/from_timestamp"] = sum(LENGTHS[members.start : index]) / FPS
    parquet.write_table(arrow.Table.from_pylist(episodes), made(root / "meta/episodes/chunk-000/file-000.parquet"))
    parquet.write_table(arrow.table({"task_index": [0, 1], "__index_level_0__": TASKS}), root / "meta/tasks.parquet")
    return root


@pytest.fixture
def opened(tiny_policy):
    file = open_policy_file(tiny_policy())
    return lambda root, robot="libero", cameras=(): DataSet(root, file, fit_robot(file, robot, cameras))


@pytest.mark.parametrize("version", PATHS)
def test_every_frame_has_its_own_images_state_and_task(opened, tmp_path, version):
    data = opened(write_data_set(tmp_path, version))
    frames = data.choose(1000)
    assert len(set(frames)) == len(frames) == sum(LENGTHS)
    for frame, observation in zip(frames, data.read(frames), strict=True):
        assert np.array_equal(observation["observation/wrist_image"], picture(*frame))
        assert np.abs(observation["observation/image"] - picture(*frame).astype(int)).mean() < 4
        assert (tuple(observation["observation/state"][:2]), observation["prompt"]) == (frame, TASKS[frame[0] % 2])


def test_frames_are_even_over_episodes_and_positions_and_others_are_held_out(opened, tmp_path):
    data = opened(write_data_set(tmp_path, "v3.0"))
    few, many = data.choose(6), data.choose(24)
    assert few == [(1, 2), (1, 6), (3, 2), (3, 7), (5, 3), (5, 9)]
    assert Counter(episode for episode, _ in many) == dict.fromkeys(range(6), 4)
    assert {episode for episode, _ in data.choose(4, few)} == {0, 2, 4}
    assert len(set(data.choose(4, many)) - set(many)) == 4
    assert data.choose(4, data.choose(1000)) == []


def test_one_state_is_split_for_a_robot_whose_cameras_are_named(opened, tmp_path):
    root = write_data_set(tmp_path, "v2.1")
    with pytest.raises(UserError, match=f"nothing for 'observation/exterior_image_1_left' among {VIDEO}, .*--camera"):
        opened(root, "droid")
    (observation,) = opened(root, "droid", [STILL, VIDEO]).read([(2, 5)])
    assert observation["observation/joint_position"].tolist() == [2, 5, *[0.5] * 5]
    assert observation["observation/gripper_position"].tolist() == [0.5]
    with pytest.raises(UserError, match=r"8 values in observation\.state, not 14"):
        opened(root, "aloha", [STILL]).read([(0, 0)])


def test_metadata_that_windows_saved_reads_the_same(opened, tmp_path):
    root = write_data_set(tmp_path, "v2.1")
    before = opened(root).choose(9)
    for path in (root / "meta").iterdir():
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert opened(root).choose(9) == before


@pytest.mark.parametrize(
    ("pattern", "content", "cause"),
    [
        ("meta/info.json", None, "give the top folder"),
        ("meta/info.json", b"{", r"cannot read .*info\.json"),
        ("meta/info.json", b'{"codebase_version": "v1.6", "fps": 1, "features": {}}', r"format v1\.6"),
        ("meta/episodes/*/*", None, "lists no episode"),
        ("meta/tasks.parquet", None, r"tasks\.parquet"),
        (
            "data/*/file-001.parquet",
            b"version https://git-lfs.github.com/spec/v1\n",
            r"cannot read .*file-001\.parquet",
        ),
        ("videos/*/*/file-000.mp4", None, r"cannot read .*file-000\.mp4"),
        ("videos/*/*/file-001.mp4", b"\0" * 100, r"cannot read .*file-001\.mp4"),
    ],
)
def test_a_missing_or_damaged_file_is_named(opened, tmp_path, pattern, content, cause):
    (path,) = write_data_set(tmp_path, "v3.0").glob(pattern)
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(UserError, match=cause):
        opened(tmp_path).read([(0, 0), (5, 0)])


def test_the_command_calibrates_on_it_and_then_reuses_the_scales(run, host, tiny_policy, tmp_path):
    line = ("ggml-flashrt", "policy", "calibrate", "-m", tiny_policy(), "--robot", "libero", "-t", 1, "-n", 3)
    line += ("--data", write_data_set(tmp_path / "data", "v3.0"), "--folder", tmp_path / "scales")
    done = run(*line)
    assert done.returncode == 0, done.stderr
    (path,) = (tmp_path / "scales").iterdir()
    stored = json.loads(path.read_text())
    assert f"Wrote {path}: scales for 23 weights, from 3 frames" in done.stdout
    assert "on 4 frames held out" in done.stdout
    assert f"{stored['fidelity']['fp8_to_model']['least_cosine']:.5f} at least" in done.stdout
    again = run(*line, "--table").stdout
    assert f"Reused {path}" in again
    assert "expert.layers.1.mlp.down_proj.weight:input" in again
    refused = run(*line, "--prompt", "go")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
