"""The self-check's second part: a sample of the served model, checked and then timed on each kind of GPU."""

import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ggml_flashrt.console import notice
from ggml_flashrt.doctor.machine import LEAST_ARCH
from ggml_flashrt.doctor.selfcheck.blame import EVERYTHING, Search, Verdict
from ggml_flashrt.doctor.selfcheck.check import turn_off, users_rig
from ggml_flashrt.doctor.selfcheck.job import SAMPLE, model_path, sample_subjects
from ggml_flashrt.doctor.selfcheck.model_record import (
    ModelKey,
    ModelRecord,
    losses,
    recall_model,
    remember_model,
    tokens_of,
)
from ggml_flashrt.doctor.selfcheck.outcome import CannotRun, CouldNotRun
from ggml_flashrt.doctor.selfcheck.record import make_key
from ggml_flashrt.doctor.selfcheck.tuning import STEPS, off_entries
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.builds import Builds, Device
from ggml_flashrt.host.driver import installed_gpus, only_hoppers
from ggml_flashrt.host.kv_cache import KvCache
from ggml_flashrt.host.matching import MOST_BATCHED_TOKENS
from ggml_flashrt.host.rig import DISABLE_ALL, INVARIANT, MMA_PREFILL, OFF_LIST, OVER_FP4, Rig
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.sample import Sample

TIMING_SECONDS = 40  # for all GPUs together
SPARE_BYTES = 2 << 30  # beside the sample, for two contexts and their scratch
VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Served:
    path: Path
    shapes: str  # its `shapes_digest`
    cache: KvCache


class ModelCheck:
    """Its records grow as it goes, so what has failed stays off even if it is cut short."""

    def __init__(self, builds: Builds, failed: Mapping[str, str]) -> None:
        """`failed` has the switches that the tiny models gave."""
        users = users_rig(builds)
        # GeForce cards sum BF16 in F32 at a quarter of the rate of stock's 8-bit products, so these wait for a timing.
        self._on_trial = (
            {} if only_hoppers() and not users.stands_in else {MMA_PREFILL: os.environ.get(MMA_PREFILL, "1")}
        )
        self._rig = Rig(builds, {**users.settings, **self._on_trial, **failed})
        too_old = [number for number, gpu in enumerate(installed_gpus()) if int(gpu.arch) < LEAST_ARCH]
        self._cards: dict[str, list[int]] = {}  # CUDA's numbers for the GPUs of each name
        for device in builds.devices:
            if device.gpu not in too_old and device.gpu not in self._cards.get(device.card, []):
                self._cards.setdefault(device.card, []).append(device.gpu)
        self.records: dict[str, ModelRecord] = {}
        self._finished = False

    def run(self, served: Served, anew: bool = False) -> None:
        """Recall or find each record, or raise CouldNotRun."""
        if DISABLE_ALL in self._rig.settings:
            return
        setup = make_key(self._rig)
        keys = {card: ModelKey(replace(setup, gpus=[card]), served.shapes, str(served.cache)) for card in self._cards}
        self.records = {card: record for card, key in keys.items() if not anew and (record := recall_model(key))}
        if unknown := [key for card, key in keys.items() if card not in self.records]:
            self._check_cards(served, unknown)
        self._finished = True

    def switches(self) -> dict[str, str]:
        """The variables that the records call for, each with a notice. The user's own list of what is off stays."""
        failed = {name: fault for record in self.records.values() for name, fault in record.failed.items()}
        switches = turn_off(self._rig, Verdict(failed=failed))
        entries = []
        for card, record in self.records.items():
            for timed in record.timed:
                entries += [entry for gpu in self._cards[card] for entry in off_entries(timed.span, timed.off, gpu)]
                for loss in losses(timed):
                    notice(f"Self-check: for {tokens_of(timed.span)} on {card}, {loss}.")
        if entries:
            own = filter(None, os.environ.get(OFF_LIST, "").split(","))
            switches[OFF_LIST] = ",".join(dict.fromkeys([*own, *entries]))
        if self._finished and self.records and not any(record.not_timed for record in self.records.values()):
            switches |= {OVER_FP4: os.environ.get(OVER_FP4, "1"), **self._on_trial}
        return switches

    def _check_cards(self, served: Served, keys: Sequence[ModelKey]) -> None:
        sample = Sample(check_model(served.path))
        _require_room(replace(self._rig.builds).devices, keys, sample.nbytes + SPARE_BYTES)
        notice(f"Checking and timing the windows on {len(sample.layers)} layers of {served.path.name}.")
        with tempfile.TemporaryDirectory() as folder:
            sample.write(model_path(Path(folder), SAMPLE))
            for key in keys:
                (card,) = key.setup.gpus
                record = self.records[card] = ModelRecord(key, served.path.name, sample.layers)
                if lacking := sample.lacking():
                    record.gaps.append(f"{', '.join(lacking)}, for which the layers had no room")
                try:
                    self._check_card(record, self._cards[card][0], Path(folder), served, TIMING_SECONDS / len(keys))
                except CannotRun as error:
                    record.gaps.append(f"the rest, because {error}")
                    notice(f"The self-check of this model ended early on {card}, because {error}.")
                try:
                    remember_model(record)
                except (UserError, OSError) as error:
                    notice(f"The self-check's result is not remembered: {error}")

    def _check_card(self, record: ModelRecord, gpu: int, folder: Path, served: Served, seconds: float) -> None:
        from ggml_flashrt.doctor.selfcheck.attempt import Bench  # slow to import, and most starts recall a result

        # Every step of up to 128 tokens must take the same windows at the invariant level, so none may be off.
        steps = [step for step in STEPS if step.tokens > MOST_BATCHED_TOKENS or INVARIANT not in self._rig.settings]
        record.not_timed = [step.span for step in steps]
        alone = os.environ[VISIBLE].split(",")[gpu] if VISIBLE in os.environ else str(gpu)
        rig = replace(self._rig, settings={**self._rig.settings, VISIBLE: alone})
        bench, search = Bench(rig, folder, sample_subjects(served.cache)), Search(rig.windows)
        record.passed, record.failed = search.verdict.passed, search.verdict.failed
        search.run(bench.attempt)
        if EVERYTHING not in record.failed:
            record.timed = bench.time(steps, search.verdict.switches(rig.windows), time.monotonic() + seconds)
            del record.not_timed[: len(record.timed)]


def _require_room(devices: Sequence[Device], keys: Sequence[ModelKey], needed: int) -> None:
    for device in devices:
        if device.free_bytes < needed and any(key.setup.gpus == [device.card] for key in keys):
            raise CouldNotRun(f"a GPU has only {device.free_bytes >> 20} MiB free, and it needs {needed >> 20}")
