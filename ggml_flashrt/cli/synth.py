"""The `synth` command."""

from dataclasses import replace
from pathlib import Path

import click

from ggml_flashrt.cli.model_options import PRESETS_EPILOG, layers_option
from ggml_flashrt.cli.options import PATH
from ggml_flashrt.errors import UserError
from ggml_flashrt.models.published import ALL_PRESETS
from ggml_flashrt.models.synth import synthesize
from ggml_flashrt.policy.synth import POLICY_PRESETS, synthesize_policy


@click.command(epilog=f"{PRESETS_EPILOG} Policies: {', '.join(POLICY_PRESETS)}.")
@click.argument("preset", type=click.Choice([*ALL_PRESETS, *POLICY_PRESETS]), metavar="PRESET")
@click.argument("out", type=PATH)
@layers_option
@click.option("--mtp", is_flag=True, help="Add Qwen3.5's draft block, for --spec-type draft-mtp.")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seed of the weights.")
def synth(preset: str, out: Path, layers: int | None, mtp: bool, seed: int) -> None:
    """Write a GGUF with a real model's shapes and types, and random weights."""
    if preset in POLICY_PRESETS:
        if mtp:
            raise UserError("a policy has no draft block; leave out --mtp.")
        click.echo(synthesize_policy(preset, out, layers=layers, seed=seed))
        return
    chosen = replace(ALL_PRESETS[preset], layers=layers or ALL_PRESETS[preset].layers, draft_block=mtp, seed=seed)
    synthesize(chosen, out)
    click.echo(f"Wrote {out}: {chosen.family}, {chosen.layers} layers, {out.stat().st_size / 1e6:,.0f} MB")
