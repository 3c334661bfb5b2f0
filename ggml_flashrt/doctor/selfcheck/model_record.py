"""The remembered results for served models: one file for each kind of GPU, build, set of shapes and cache type."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ggml_flashrt.cache import cache_dir, digest
from ggml_flashrt.doctor.selfcheck.record import KIND as FOLDER
from ggml_flashrt.doctor.selfcheck.record import Key
from ggml_flashrt.doctor.selfcheck.tuning import ALL, OVERLAP, Timed
from ggml_flashrt.documents import read_document, write_document
from ggml_flashrt.errors import UserError

KIND = "model-check"
NAMES = {OVERLAP: "overlapping launches", ALL: "all windows"}


@dataclass(frozen=True)
class ModelKey:
    setup: Key  # with one GPU
    shapes: str
    cache: str


@dataclass
class ModelRecord:
    key: ModelKey
    model: str  # the name of the file that was checked
    layers: list[int] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    timed: list[Timed] = field(default_factory=list)
    not_timed: list[str] = field(default_factory=list)  # ranges of tokens
    gaps: list[str] = field(default_factory=list)  # what else was left out, and why


def recall_model(key: ModelKey) -> ModelRecord | None:
    with suppress(UserError):
        if (record := read_document(_path(key), KIND, ModelRecord)).key == key:
            return record
    return None


def remember_model(record: ModelRecord) -> None:
    path = _path(record.key)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_document(path, KIND, record)


def latest_model_records(shapes: str | None = None) -> list[ModelRecord]:
    """The newest for each kind of GPU: of these shapes, or else of those that were checked last."""
    records: dict[str, ModelRecord] = {}
    with suppress(UserError, OSError):
        for path in sorted(_folder().glob("*.yaml"), key=lambda path: -path.stat().st_mtime_ns):
            with suppress(UserError):
                record = read_document(path, KIND, ModelRecord)
                shapes = shapes or record.key.shapes
                if record.key.shapes == shapes:
                    records.setdefault(str(record.key.setup.gpus), record)
    return list(records.values())


def describe_model_record(record: ModelRecord) -> Iterator[tuple[str, str]]:
    setup = record.key.setup
    where = f"{record.model} with a cache of {record.key.cache} on {', '.join(setup.gpus)}"
    yield "model check", " ".join([f"{where}, overlay {setup.overlay_sha256[:12]}", *setup.switches])
    yield "layers", " ".join(map(str, record.layers))
    yield "passed", " ".join(record.passed) or "none"
    for name, fault in record.failed.items():
        yield "turned off", f"{name}, because a run {fault}"
    for timed in sorted(record.timed, key=lambda timed: int(timed.span.partition("-")[0])):
        yield "timed", "; ".join([f"{tokens_of(timed.span)}: {timed.speedup:.2f}x", *losses(timed)])
    if record.not_timed:
        yield "not timed", ", ".join(map(tokens_of, record.not_timed))
    for gap in record.gaps:
        yield "left out", gap


def losses(timed: Timed) -> list[str]:
    return [f"turned off {NAMES.get(name, name)}, which took {loss:.0%} longer" for name, loss in timed.off.items()]


def tokens_of(span: str) -> str:
    first, _, last = span.partition("-")
    return "1 token" if last == "1" else f"{first} to {last} tokens" if last else f"{first} tokens and more"


def _folder() -> Path:
    return cache_dir() / FOLDER / "models"


def _path(key: ModelKey) -> Path:
    return _folder() / f"{digest(asdict(key))[:16]}.yaml"
