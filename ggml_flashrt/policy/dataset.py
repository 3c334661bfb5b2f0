"""Frames of a LeRobot data set on disk, in its formats 2.0, 2.1 and 3.0."""

import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ggml_flashrt.calibration.samples import spread, stratify
from ggml_flashrt.errors import UserError
from ggml_flashrt.policy.extra import extra
from ggml_flashrt.policy.file import THREADS, PolicyFile
from ggml_flashrt.policy.inputs import Observation
from ggml_flashrt.policy.robots import Robot
from ggml_flashrt.text import read_text_file

INFO = "meta/info.json"
Frame = tuple[int, int]  # an episode's index, and a position in it


@dataclass(frozen=True)
class Episode:
    length: int
    table: Path
    videos: dict[str, tuple[Path, float]]  # each camera's file, and the second at which the episode starts there


class DataSet:
    def __init__(self, root: Path, file: PolicyFile, robot: Robot) -> None:
        self._root, self._robot = root, robot
        if not (root / INFO).is_file():
            raise UserError(f"{root} has no {INFO}; give the top folder of a LeRobot data set.")
        with _reading(root / INFO):
            self._info = json.loads(read_text_file(root / INFO))
            version, self._fps = self._info["codebase_version"], float(self._info["fps"])
            kinds = {key: feature["dtype"] for key, feature in self._info["features"].items()}
        if version not in ("v2.0", "v2.1", "v3.0"):
            raise UserError(f"{root} is in LeRobot's format {version}; convert it to v2.1 or v3.0.")
        images = [key for key, kind in kinds.items() if kind in ("image", "video")]
        slots = zip(robot.cameras, file.processing.cameras, strict=False)
        self.cameras = {key: self._feature(images, key, slot, "name each view's with --camera") for key, slot in slots}
        self._state = self._state_features([key for key in kinds if key not in images], file.processing.state_key)
        self._videos = [key for key in self.cameras.values() if kinds[key] == "video"]
        with _reading(root / "meta"):
            self._episodes, self._tasks = self._read_meta_3() if version == "v3.0" else self._read_meta_2()
            if not self.choose(1):
                raise ValueError("it lists no episode")

    def choose(self, count: int, excluded: Collection[Frame] = ()) -> list[Frame]:
        """Evenly over episodes, and over the positions in each. Episodes with `excluded` frames come last."""
        episodes = [index for index, episode in sorted(self._episodes.items()) if episode.length > 0]
        used = {index for index, _position in excluded}
        if untouched := [index for index in episodes if index not in used]:
            places = stratify([self._episodes[index].length for index in untouched], count)
            return [(untouched[group], position) for group, position in places]
        frames = ((index, position) for index in episodes for position in range(self._episodes[index].length))
        left = [frame for frame in frames if frame not in excluded]
        return spread(left, min(count, len(left)))

    def read(self, frames: Sequence[Frame]) -> list[Observation]:
        with ThreadPoolExecutor(THREADS) as threads:
            return list(threads.map(self._observation, frames))

    def _feature(self, keys: Sequence[str], own: str, checkpoints: str, fix: str) -> str:
        """The robot's key, a key with the same last word, or the checkpoint's key."""
        alike = [key for key in keys if _last_word(key) == _last_word(own)]
        for key in (own, *(alike if len(alike) == 1 else ()), checkpoints):
            if key in keys:
                return key
        raise UserError(f"{self._root} has nothing for {own!r} among {', '.join(keys) or 'its features'}; {fix}.")

    def _state_features(self, keys: Sequence[str], checkpoints: str) -> list[str]:
        """One for each part of the robot's state, or one for all of them."""
        fix = "use a data set of this robot"
        return list(dict.fromkeys(self._feature(keys, part, checkpoints, fix) for part in self._robot.state))

    def _read_meta_2(self) -> tuple[dict[int, Episode], dict[int, str]]:
        def records(name: str) -> list[dict[str, Any]]:
            return [json.loads(line) for line in read_text_file(self._root / "meta" / name).split("\n") if line.strip()]

        def episode(index: int, length: int) -> Episode:
            place = {"episode_index": index, "episode_chunk": index // self._info["chunks_size"]}
            videos = {key: (self._path("video_path", video_key=key, **place), 0.0) for key in self._videos}
            return Episode(length, self._path("data_path", **place), videos)

        episodes = {it["episode_index"]: episode(it["episode_index"], it["length"]) for it in records("episodes.jsonl")}
        return episodes, {it["task_index"]: it["task"] for it in records("tasks.jsonl")}

    def _read_meta_3(self) -> tuple[dict[int, Episode], dict[int, str]]:
        def episode(row: dict[str, Any]) -> Episode:
            def place(start: str) -> dict[str, int]:
                return {name: row[f"{start}/{name}"] for name in ("chunk_index", "file_index")}

            videos = {
                key: (
                    self._path("video_path", video_key=key, **place(f"videos/{key}")),
                    row[f"videos/{key}/from_timestamp"],
                )
                for key in self._videos
            }
            return Episode(row["length"], self._path("data_path", **place("data")), videos)

        parquet = extra("pyarrow.parquet")
        episodes: dict[int, Episode] = {}
        for path in self._root.glob("meta/episodes/*/[!.]*.parquet"):
            columns = [name for name in parquet.read_schema(path).names if not name.startswith("stats/")]
            episodes |= {
                row["episode_index"]: episode(row) for row in parquet.read_table(path, columns=columns).to_pylist()
            }
        tasks = parquet.read_table(self._root / "meta/tasks.parquet").to_pydict()
        texts = tasks.get("task") or tasks["__index_level_0__"]  # pandas's name for an index with none
        return episodes, dict(zip(tasks["task_index"], texts, strict=True))

    def _path(self, pattern: str, **fields: object) -> Path:
        return self._root / self._info[pattern].format(**fields)

    def _observation(self, frame: Frame) -> Observation:
        episode = self._episodes[frame[0]]
        stills = {key for key in self.cameras.values() if key not in episode.videos}
        with _reading(episode.table):
            columns = [*self._state, *stills, "task_index", "timestamp"]
            place = [("episode_index", "==", frame[0]), ("frame_index", "==", frame[1])]
            rows = extra("pyarrow.parquet").read_table(episode.table, columns=columns, filters=place).to_pylist()
            if len(rows) != 1:
                raise ValueError(f"it has {len(rows)} rows for frame {frame[1]} of episode {frame[0]}")
            (row,) = rows
            images = {key: extra("PIL.Image").open(io.BytesIO(row[key]["bytes"])).convert("RGB") for key in stills}
            prompt, state = self._tasks[row["task_index"]], np.hstack([row[key] for key in self._state])
        if len(state) != self._robot.state_size:
            found = f"{len(state)} values in {' and '.join(self._state)}, not {self._robot.state_size}"
            raise UserError(f"{self._root} has {found}; use a data set of this robot, or give another --robot.")
        images |= {
            key: self._video_frame(path, start + row["timestamp"]) for key, (path, start) in episode.videos.items()
        }
        views = {key: np.asarray(images[feature]) for key, feature in self.cameras.items()}
        return {"prompt": prompt, **views, **self._robot.state_parts(state)}

    def _video_frame(self, path: Path, second: float) -> np.ndarray:
        margin = 0.5 / self._fps
        with _reading(path, extra("av").FFmpegError), path.open("rb") as file, extra("av").open(file) as video:
            stream = video.streams.video[0]
            video.seek(int(max(second - margin, 0) / stream.time_base), stream=stream)
            found = next((frame for frame in video.decode(stream) if frame.time > second - margin), None)
            if found is None or found.time > second + margin:
                raise ValueError(f"it has no frame at {second:.3f} s")
            return found.to_ndarray(format="rgb24")


def _last_word(key: str) -> str:
    return re.split("[./]", key)[-1]


@contextmanager
def _reading(path: Path, *others: type[Exception]) -> Iterator[None]:
    errors: tuple[type[Exception], ...] = (OSError, ValueError, LookupError, TypeError, AttributeError, *others)
    try:
        yield
    except errors as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise UserError(f"cannot read {path} ({cause}); download the whole data set again.") from error
