"""The `doctor` command."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from pathlib import Path

import click

from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.model_options import cache_options
from ggml_flashrt.cli.options import PATH, build_options
from ggml_flashrt.console import notice
from ggml_flashrt.doctor.cards import Card, find_card
from ggml_flashrt.doctor.coverage import describe_matching
from ggml_flashrt.doctor.forecast import Forecast, read_measured
from ggml_flashrt.doctor.machine import LEAST_ARCH, describe_gpu, describe_machine, require_toolchain
from ggml_flashrt.doctor.selfcheck.attempt import CouldNotRun
from ggml_flashrt.doctor.selfcheck.blame import Search
from ggml_flashrt.doctor.selfcheck.check import run_self_check, users_rig
from ggml_flashrt.doctor.selfcheck.model_check import ModelCheck, Served
from ggml_flashrt.doctor.selfcheck.model_record import ModelRecord, describe_model_record, latest_model_records
from ggml_flashrt.doctor.selfcheck.record import Record, describe_record, latest_record, make_key
from ggml_flashrt.errors import UserError
from ggml_flashrt.host import driver
from ggml_flashrt.host.build import BuildRequest, ensure_builds, ensure_matchers
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.graph import Gpu
from ggml_flashrt.host.kv_cache import F16_CACHE, KvCache
from ggml_flashrt.host.matching import match_model
from ggml_flashrt.host.rig import INVARIANT, MMA_PREFILL, OFF_LIST, OVER_FP4, STAND_IN
from ggml_flashrt.models.inspect import Model, check_model
from ggml_flashrt.models.sample import shapes_digest

FAMILIES = ("FRT_", "GGML_FLASHRT_NO_", "GGML_CUDA_")
SWITCH_PREFIXES = (*FAMILIES, INVARIANT, MMA_PREFILL, STAND_IN, OFF_LIST, OVER_FP4)
NO_FUSION = "GGML_CUDA_DISABLE_FUSION"


@click.command()
@click.option("-m", "--model", type=PATH, metavar="MODEL", help="Also show what this GGUF may gain.")
@click.option("--gpu", "gpu_name", metavar="NAME", help="Answer for this GPU, such as 'RTX 5090', not this machine's.")
@cache_options
@click.option("--self-check", is_flag=True, help="Run serve's self-check again, with -m on that model too.")
@build_options
def doctor(request: BuildRequest, model: Path | None, gpu_name: str | None, cache: KvCache, self_check: bool) -> None:
    """Show the toolchain, the GPU, the latest self-check, and what a model may gain.

    With -m it builds only a small CPU library, if there is no build yet. The model is mapped into main memory and
    not run. With no GPU and no --gpu, the answer is for a made-up H100.
    """
    if not model and (gpu_name or cache != F16_CACHE):
        raise UserError("--gpu, -ctk and -ctv ask about a model; give -m MODEL.")
    card = find_card(gpu_name) if gpu_name else None
    checked = check_model(model) if model else None
    gpus = driver.installed_gpus()
    _show(describe_machine(gpus))
    _show(("switch", f"{name}={value}") for name, value in os.environ.items() if name.startswith(SWITCH_PREFIXES))
    if NO_FUSION in os.environ:
        _show([("warning", f"where {NO_FUSION} turns stock's fusions off, no window runs")])
    require_toolchain()
    served = Served(checked.files[0], shapes_digest(checked), cache) if checked else None
    record, of_model = _check_anew(ensure_builds(request), served) if self_check else (latest_record(), [])
    _show(describe_record(record) if record else [("self-check", "none is remembered")])
    for each in of_model if self_check else latest_model_records(served.shapes if served else None):
        _show(describe_model_record(each))
    if checked:
        _show_model(request, checked, card or _own_card(gpus), cache)
    if self_check and record:
        if not_timed := [each for each in of_model if each.not_timed and not each.failed and not record.failed]:
            raise UserError(f"the self-check of {not_timed[0].model} did not reach its end; the lines above say where.")
        conclude(not record.failed and not any(each.failed for each in of_model))


def _check_anew(builds: Builds, served: Served | None) -> tuple[Record, list[ModelRecord]]:
    builds.require_gpu("the self-check")
    rig = users_rig(builds)
    try:
        record = run_self_check(rig, make_key(rig), Search(rig.windows))
        check = ModelCheck(builds, dict.fromkeys(record.verdict.switches(rig.windows), "1"))
        if served:
            check.run(served, anew=True)
        return record, list(check.records.values())
    except (CouldNotRun, OSError) as error:
        raise UserError(f"the self-check could not run to its end: {error}; mend that and try again.") from error


def _own_card(gpus: Sequence[driver.Gpu]) -> Card:
    for gpu in gpus:
        if int(gpu.arch) >= LEAST_ARCH:
            return Card("this machine's GPU", Gpu(int(gpu.arch), gpu.sm_count, gpu.shared_bytes), gpu.peak_bandwidth)
    return replace(find_card("H100"), name="a made-up H100")


def _show_model(request: BuildRequest, model: Model, card: Card, cache: KvCache) -> None:
    path, where = model.files[0], f"{card.name} ({describe_gpu(*astuple(card.gpu))})"
    if card.gpu.compute_capability < LEAST_ARCH:
        click.echo(f"\nNo model gains on {where}: windows need sm_{LEAST_ARCH} or later.")
        return
    builds = ensure_matchers(request)
    if builds.has_cuda and not builds.devices:  # raises if the builds cannot start
        notice("These CUDA builds find no GPU.")
    notice(f"Reading {path}")
    matchings = match_model(builds, path, card.gpu, cache)
    one_token, _, prefill = matchings.values()
    plain_token, _, plain_prefill = (matchings if cache == F16_CACHE else match_model(builds, path, card.gpu)).values()
    click.echo(f"\nWindows on {where},")
    click.echo(f"with every layer on the GPU, flash attention and a cache of {cache} for each sequence.")
    for batch, matching in matchings.items():
        click.echo(f"\n{batch}")
        _show(describe_matching(matching))
    click.echo("\nA window may also decline for where a GPU's buffers lie; run with GGML_FLASHRT_DEBUG=1 to see that.")
    click.echo(f"\nWill it gain on {card.name}?")
    _show(Forecast(model, card, cache, one_token, prefill, (plain_token, plain_prefill), read_measured()).lines())


def _show(rows: Iterable[tuple[str, str]]) -> None:
    for label, text in rows:
        click.echo(f"{label:<15}{text}")
