"""The `qualify` command, which is also qualification/run_qualification.py."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import click

from ggml_flashrt import layout
from ggml_flashrt.checks.preset_model import preset_model
from ggml_flashrt.checks.report import write_progress, write_report
from ggml_flashrt.checks.soundness import check_sound_model
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.options import NO_GPU, PATH, CheckOptions, Matching, check_options
from ggml_flashrt.documents import read_document
from ggml_flashrt.errors import UserError
from ggml_flashrt.files import require_writable
from ggml_flashrt.gates.bindings import read_bindings
from ggml_flashrt.gates.catalog import format_catalog
from ggml_flashrt.gates.e2e import EndToEnd
from ggml_flashrt.gates.golden import golden_path
from ggml_flashrt.gates.manifest import check_manifest
from ggml_flashrt.gates.patch_gate import check_patches, unreached
from ggml_flashrt.gates.pins import Pins, check_pins
from ggml_flashrt.gates.protocols import ServerFailure
from ggml_flashrt.host.check_flags import require_check_flags
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.policy.gates import FAMILY as POLICY
from ggml_flashrt.policy.gates import policy_gates

BINDINGS = layout.PROJECT / "bindings"
PINS = layout.PROJECT / "qualification" / "pins.yaml"
# Goldens are the user's own, so an installed copy keeps them under the working directory.
GOLDENS = (Path() if layout.INSTALLED else layout.PROJECT) / "qualification" / "goldens"
URL = Matching("URL", r"https?://[\w.:\[\]-]+(/[\w./-]*)?", "http://127.0.0.1:8080")


@click.command()
@click.option("--e2e", is_flag=True, help="Also compare a server's answers with the golden.")
@click.option("--url", type=URL, help="Ask this running server instead of starting one. Implies --e2e.")
@click.option("--update-golden", is_flag=True, help="Record the golden first. Implies --e2e.")
@click.option("--family", "families", multiple=True, metavar="NAME", help="Check only this binding. May be repeated.")
@click.option("-m", "--model", "path", type=PATH, help="Serve this GGUF, not the binding's preset. Implies --e2e.")
@click.option("--server-flags", metavar="FLAGS", help="The server's flags, in place of the binding's.")
@click.option("--timeout", type=click.IntRange(1, 86400), default=60, metavar="S", help="Seconds for a request: 60.")
@click.option("--bindings", "folder", type=PATH, default=BINDINGS, metavar="DIR", help="In place of bindings/.")
@click.option("--pins", type=PATH, default=PINS, metavar="FILE", help="In place of qualification/pins.yaml.")
@click.option("--goldens", type=PATH, default=GOLDENS, metavar="DIR", help="In place of qualification/goldens/.")
@click.option("--catalog", is_flag=True, help="Print the structure catalog, and run no gate.")
@check_options
def qualify(
    options: CheckOptions,
    e2e: bool,
    url: str | None,
    update_golden: bool,
    families: tuple[str, ...],
    path: Path | None,
    server_flags: str | None,
    timeout: int,
    folder: Path,
    pins: Path,
    goldens: Path,
    catalog: bool,
) -> None:
    """Run the release gates: pins and manifest, which need no GPU, and with --e2e the golden."""
    e2e = e2e or update_golden or bool(url or path)
    if catalog:
        if e2e or options.json:
            raise UserError("--catalog runs no gate; give it without --json and the e2e options.")
        click.echo(format_catalog(options.open_rig().windows))
        return
    if url and update_golden:
        raise UserError("a golden comes from stock, not from a running server; give --update-golden without --url.")
    if path and families:
        raise UserError("the model decides the family; give -m without --family.")
    model = check_sound_model(path) if path else None
    named = (model.architecture,) if model else families
    if POLICY in named and (url or server_flags is not None):
        raise UserError(f"the gates of {POLICY} use no server; leave out --url and --server-flags.")
    languages = tuple(family for family in named if family != POLICY)
    bindings = read_bindings(folder, languages) if languages or not named else {}
    if url and len(bindings) > 1:
        raise UserError("--url needs to know the server's model; give -m MODEL, or one --family for its preset.")
    flags = {
        family: _split(binding.e2e.flags if server_flags is None else server_flags)
        for family, binding in bindings.items()
    }
    pinned = read_document(pins, "pins", Pins)
    rig = options.open_rig()

    gates = {"pins": _judge("pins", check_pins(rig, pinned))}
    for family, binding in bindings.items():
        gates[f"manifest {family}"] = _judge(f"manifest {family}", check_manifest(rig, binding))
    if e2e and bindings and not url and not (update_golden and any(gates.values())):
        gates["e2e host patches"] = _judge("e2e host patches", check_patches(rig, timeout))
        if left := unreached(bool(rig.builds.devices)):
            click.echo(f"not run  the code of patch {', '.join(left)}{'' if rig.builds.devices else ', with no GPU'}")
    if update_golden and any(gates.values()):
        click.echo("No golden is recorded, and the e2e gate does not run, while another gate is red.")
    elif e2e:
        if not rig.builds.devices:
            click.echo(NO_GPU)
        for family, binding in bindings.items():
            write_progress(options.json, "qualification", rig, problems=gates)
            golden = golden_path(goldens, path.stem if path else binding.preset, rig)
            served = model or check_model(preset_model(binding.preset))
            gate = EndToEnd(rig, served, binding.e2e.protocol, flags[family], golden, timeout)
            gates[f"e2e {family}"] = _judge(f"e2e {family}", _run_e2e(gate, url, update_golden))
    else:
        click.echo("not run  e2e, which needs --e2e")
    if POLICY in named or not (named or url):
        red = update_golden and any(gates.values())
        wanted = {"e2e": e2e and not red, "update": update_golden and not red, "required": POLICY in named}
        for name, findings in policy_gates(rig, folder, goldens, model, **wanted):
            gates[name] = _judge(name, findings)
    passed = not any(gates.values())
    write_report(options.json, "qualification", rig, passed=passed, problems=gates)
    conclude(passed)


def _split(flags: str) -> list[str]:
    try:
        words = shlex.split(flags)
    except ValueError as error:
        raise UserError(f"cannot split the server flags {flags!r}: {error}; quote them as for a shell.") from error
    require_check_flags(words)
    return words


def _run_e2e(gate: EndToEnd, url: str | None, update: bool) -> Iterator[str]:
    problems: list[str] = []
    try:
        if update:
            gate.path.parent.mkdir(parents=True, exist_ok=True)
            require_writable(gate.path)
            problems += gate.update()
        yield from problems or gate.check(url and url.rstrip("/"))
    except ServerFailure as failure:
        yield str(failure)


def _judge(gate: str, findings: Iterator[str]) -> list[str]:
    problems = list(findings)
    click.echo("\n           ".join([f"{'RED' if problems else 'green':<9}{gate}", *problems]))
    return problems
