"""The gated delta net and Mamba-2."""

import numpy as np

from kit.interpreter.steps import clear, memory, normalize, project, sigmoid, silu, unit


def _mixer_inputs(plan):
    """The mixed channels, the gate, the rates and the strengths, as [sequence][step][value]."""
    if plan["x"]:
        x = normalize(plan["norm"], memory(plan["x"], plan["tokens"], plan["matrices"][0]["width"]).astype(float))
        found = [project(matrix, x) for matrix in plan["matrices"]]
    else:
        widths = (plan["history"]["width"] // 3, plan["heads"] * plan["head_size"], plan["heads"])
        found = [
            memory(slab["data"], plan["tokens"], width, strides=(4 * slab["stride"], 4)).astype(float)
            for slab, width in zip(plan["inputs"], widths, strict=False)
        ]
    return [each.reshape(plan["sequences"], -1, each.shape[-1]) for each in (*found, found[-1])[:4]]


def run_recurrent(plan):
    sequences, heads, size, groups = (plan[key] for key in ("sequences", "heads", "head_size", "groups"))
    mamba, sources = plan["kind"] == "mamba", memory(plan["sources"], sequences, dtype=np.int32)
    mixed, gate, rates, strengths = _mixer_inputs(plan)
    steps, channels = mixed.shape[1:]

    def start(rows):
        clear(rows["zeroed"], rows["width"])
        return memory(rows["cache"], sources.max() + 1, rows["width"])[sources].astype(float)

    def keep(rows, back, values):
        if back < plan["snapshots"]:
            memory(rows["out"] + 4 * back * rows["snapshot_stride"], *values.shape)[...] = values

    history = memory(plan["gathered"], sequences, 3 * channels) if plan["gathered"] else start(plan["history"])
    window = np.concatenate([history.reshape(sequences, channels, 3), mixed.swapaxes(1, 2)], axis=2)
    state = start(plan["state"]).reshape(sequences, heads, size, 128)
    rates = np.logaddexp(0, rates + memory(plan["rate_bias"], heads))
    group_of = np.arange(heads) // (heads // groups) if mamba else np.arange(heads) % groups
    read = np.empty((sequences, steps, heads, size))
    for step in range(steps):
        x = (window[..., step : step + 4] * memory(plan["taps"], channels, 4)).sum(axis=2)
        x = silu(x + memory(plan["tap_bias"], channels) if plan["tap_bias"] else x)
        query, key = (
            x[:, first : first + 128 * groups].reshape(sequences, groups, 1, 128)[:, group_of]
            for first in (plan["first_query"], plan["first_key"])
        )
        value = x[:, plan["first_value"] :][:, : heads * size].reshape(sequences, heads, size)
        state = state * np.exp(rates[:, step] * memory(plan["decay"], heads))[..., None, None]
        if mamba:
            state += (value * rates[:, step, :, None])[..., None] * key
            read[:, step] = (state * query).sum(axis=3) + value * memory(plan["skip"], heads, 1)
        else:
            query, key = (unit(each, plan["unit_eps"]) * plan["unit_scale"] for each in (query, key))
            state += ((value - (state * key).sum(axis=3)) * sigmoid(strengths[:, step, :, None]))[..., None] * key
            read[:, step] = (state * query).sum(axis=3) / 128**0.5
        keep(plan["history"], steps - 1 - step, window[..., step + 1 : step + 4].reshape(sequences, -1))
        keep(plan["state"], steps - 1 - step, state.reshape(sequences, -1))
    gate = silu(gate).reshape(-1, plan["norm_width"])
    out = unit(read.reshape(gate.shape) * (gate if mamba else 1), plan["out_norm"]["eps"]) * (1 if mamba else gate)
    out = out.reshape(-1, plan["norm_weights"]) * memory(plan["out_norm"]["weight"], plan["norm_weights"])
    memory(plan["out"], *out.shape)[...] = out
