"""The remembered results: one file in the cache for each GPU, driver and build."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from ggml_flashrt.cache import cache_dir
from ggml_flashrt.doctor.selfcheck.blame import EVERYTHING, Verdict
from ggml_flashrt.documents import read_document, write_document
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.mirror import fingerprint, list_files
from ggml_flashrt.host.provenance import provenance
from ggml_flashrt.host.rig import Rig

KIND = "self-check"


@dataclass(frozen=True)
class Key:
    gpus: list[str]
    driver: str
    host: str
    overlay_sha256: str
    files: str  # tells apart builds of the same sources, such as those for two architectures
    switches: list[str]  # the user's, since a window that was off was not checked


@dataclass(frozen=True)
class Record:
    key: Key
    passed: list[str]
    failed: dict[str, str]
    not_checked: list[str]

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.passed, self.failed)


def make_key(rig: Rig) -> Key:
    origin = provenance(rig.builds)
    return Key(
        gpus=list(origin.gpus),
        driver=origin.driver or "unknown",
        host=origin.host or "unknown",
        overlay_sha256=origin.overlay_sha256 or "unknown",
        files=fingerprint(list_files(rig.builds.flashrt)),
        switches=sorted(f"{name}={value}" for name, value in rig.settings.items()),
    )


def make_record(rig: Rig, key: Key, verdict: Verdict) -> Record:
    others = [window.name for window in rig.windows if window.name not in (*verdict.passed, *verdict.failed)]
    return Record(key, verdict.passed, verdict.failed, others)


def recall(rig: Rig, key: Key) -> Record | None:
    """None if there is no whole record of this version, which names each of the build's windows once."""
    try:
        record = read_document(_path(key), KIND, Record)
    except UserError:
        return None
    named = [name for name in (*record.passed, *record.failed, *record.not_checked) if name != EVERYTHING]
    return record if record.key == key and sorted(named) == sorted(window.name for window in rig.windows) else None


def remember(record: Record) -> None:
    path = _path(record.key)
    path.parent.mkdir(exist_ok=True)
    write_document(path, KIND, record)


def latest_record() -> Record | None:
    """The newest record, for a caller that has no build at hand."""
    try:
        paths = sorted((cache_dir() / KIND).glob("*.yaml"), key=lambda path: path.stat().st_mtime_ns)
        return read_document(paths[-1], KIND, Record) if paths else None
    except UserError:
        return None


def describe_record(record: Record) -> Iterator[tuple[str, str]]:
    key = record.key
    setup = f"{', '.join(key.gpus)}, driver {key.driver}, llama.cpp {key.host}, overlay {key.overlay_sha256[:12]}"
    yield "self-check", " ".join([setup, *key.switches])
    yield "passed", " ".join(record.passed) or "none"
    for name, fault in record.failed.items():
        yield "turned off", f"{name}, because a run {fault}"
    yield "not checked", " ".join(record.not_checked) or "none"


def _path(key: Key) -> Path:
    return cache_dir() / KIND / f"{hashlib.sha256(json.dumps(asdict(key)).encode()).hexdigest()[:16]}.yaml"
