"""ggml's own convolution and scans stand in for the recurrent kernels."""

import ctypes
from dataclasses import dataclass

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

WIDTH, HEADS, GROUPS, KEY_SIZE, TAPS = 192, 4, 2, 128, 4
KEYS = GROUPS * KEY_SIZE
UNIT_EPS, UNIT_SCALE = 1e-4, KEY_SIZE**-0.5
ENDS = {"mixer", "history", "state"}


@dataclass
class Batch:
    """Sequence n ends in cell n + 2. The first starts from zeros, and each other from the cell before its own."""

    stages: object
    sequences: int = 2
    steps: int = 4  # so that the reference samples every token
    snapshots: int = 3
    fault: str | None = None

    def __post_init__(self):
        self.tokens = self.sequences * self.steps
        self.sources = np.array([0, *range(2, self.sequences + 1)], np.int32)

    def table(self, width):
        """A cache as [snapshot][cell][value], its rows in the plan, and its values as the scan reads them."""
        cache = self.stages.floats(self.snapshots, self.sequences + 2, width)
        rows = {"cache": cache, "out": cache[0, 2:], "width": width, "snapshot_stride": cache[0].size, "zeroed": cache}
        start = cache[0].copy()
        start[0] *= self.fault == "not zeroed"
        return rows, start[2:] if self.fault == "source" else start[self.sources]

    def keep(self, rows, snapshots, name):
        """`snapshots` are [tokens before the last][sequence][value]."""
        if self.fault == f"{name} in turn":
            snapshots = snapshots[::-1]
        count = 1 if self.fault == f"no snapshot of the {name}" else len(snapshots)
        self.stages.write(rows["cache"][:count, 2:], snapshots[:count].reshape(count, self.sequences, -1))

    @property
    def kept(self):
        return min(self.steps, self.snapshots)

    def convolve(self, plan, mixed, history):
        cpu, channels = self.stages.cpu, mixed.shape[1]
        fresh = mixed.reshape(self.sequences, self.steps, channels).swapaxes(1, 2)
        window = np.concatenate([history.reshape(self.sequences, channels, TAPS - 1), fresh], axis=2)
        ends = [window[..., self.steps - back :][..., : TAPS - 1] for back in range(self.kept)]
        self.keep(plan["history"], np.array(ends), "history")
        x = cpu("ssm_conv", (self.sequences, self.steps, channels), window, plan["taps"])
        return cpu.each("silu", cpu.each("add", x, plan["tap_bias"]) if "tap_bias" in plan else x)

    def heads(self, x, first, count, size=KEY_SIZE):
        return x[..., first : first + count * size].reshape(self.sequences, self.steps, count, size)

    def groups(self, x, first):
        keys = self.heads(x, first, GROUPS)
        return keys[:, :, ::-1] if self.fault == "group" else keys

    def scan(self, plan, name, *operands):
        """What the queries read, as [token][column]."""
        read, states = np.split(
            self.stages.cpu(name, -1, *operands, ctypes.c_int64(self.snapshots)), [plan["out"].size]
        )
        self.keep(plan["state"], states.reshape(self.snapshots, -1)[: self.kept], "state")
        return read.reshape(plan["out"].shape)

    def plan(self, kind, head_size):
        """What both kinds have, and the history and the state that the sequences start from."""
        stages, columns = self.stages, HEADS * head_size
        channels = columns + 2 * KEYS
        (history, past), (state, start) = self.table((TAPS - 1) * channels), self.table(columns * KEY_SIZE)
        plan = {"kind": kind, "tokens": self.tokens, "sequences": self.sequences, "snapshots": self.snapshots}
        plan |= {"heads": HEADS, "head_size": head_size, "groups": GROUPS, "sources": self.sources}
        plan |= {"history": history, "state": state, "taps": stages.floats(channels, TAPS) / 2}
        plan |= {"rate_bias": stages.floats(HEADS), "decay": -0.1 - np.abs(stages.floats(HEADS)) / 4}
        plan["out"] = stages.floats(self.tokens, columns)
        stages.write(self.sources, 1)  # the output may take their memory
        return plan, past, start.reshape(self.sequences, HEADS, head_size, KEY_SIZE)

    def decay(self, plan):
        return plan["decay"] * np.float32(1.05 if self.fault == "decay" else 1)

    def finish(self, plan, out):
        out = out.reshape(plan["out"].shape)
        out[-1] *= np.nan if self.fault == "nan" else 1
        self.stages.write(plan["out"], out)


def delta_net(batch, float_rates=False):
    stages, cpu, fault = batch.stages, batch.stages.cpu, batch.fault
    plan, history, state = batch.plan("delta_net", KEY_SIZE)
    x, norm = stages.floats(batch.tokens, WIDTH), stages.new_norm(WIDTH)
    traced, rounded = stages.stage(stages.norm(x, norm))
    matrices = [stages.new_matrix(rows, WIDTH) for rows in (len(plan["taps"]), HEADS * KEY_SIZE, HEADS, HEADS)]
    products = [stages.project(matrix, rounded, fault=fault if matrix is matrices[1] else None) for matrix in matrices]
    if float_rates:
        matrices[2] = {"data": stages.floats(HEADS, WIDTH) / 4, "width": WIDTH, "rows": HEADS, "format": Type.F32}
        seen = rounded if fault == "rounded rates" else traced["exact"]
        products[2] = cpu("mul_mat", products[2].shape, matrices[2]["data"], seen)
    mixed, gate, rates, strengths = products
    plan |= {"x": x, "norm": norm, "matrices": matrices, "first_query": 0, "first_key": KEYS, "first_value": 2 * KEYS}
    plan |= {"unit_eps": UNIT_EPS, "unit_scale": UNIT_SCALE, "out_norm": stages.new_norm(KEY_SIZE)}
    plan |= {"norm_width": KEY_SIZE, "norm_weights": KEY_SIZE}
    stages.write(x, 0)

    convolved, each_head = batch.convolve(plan, mixed, history), (batch.sequences, batch.steps, HEADS, 1)
    queries, keys = (
        cpu.each("scale", cpu.each("rms_norm", batch.groups(convolved, first), UNIT_EPS), UNIT_SCALE)
        for first in (0, KEYS)
    )
    rates = cpu.each("softplus", rates + plan["rate_bias"]) * batch.decay(plan)
    operands = (rates.reshape(each_head), cpu.each("sigmoid", strengths).reshape(each_head), state)
    read = batch.scan(plan, "gated_delta_net", queries, keys, batch.heads(convolved, 2 * KEYS, HEADS), *operands)
    read, gate = read.reshape(-1, KEY_SIZE), cpu.each("silu", gate).reshape(-1, KEY_SIZE)
    early = fault == "gate and norm in turn"
    batch.finish(
        plan, stages.norm(read * gate, plan["out_norm"]) if early else stages.norm(read, plan["out_norm"]) * gate
    )
    return plan, {"input": traced, "products": products}


def mamba(batch):
    stages, cpu, fault, size = batch.stages, batch.stages.cpu, batch.fault, 64
    plan, history, state = batch.plan("mamba", size)
    columns, channels = HEADS * size, len(plan["taps"])
    rows = stages.floats(batch.tokens, columns + channels + HEADS)
    gate, mixed, rates = np.split(rows, [columns, columns + channels], axis=1)
    plan["inputs"] = [{"data": part, "stride": rows.shape[1]} for part in (mixed, gate, rates)]
    plan |= {"first_value": 0, "first_key": columns, "first_query": columns + KEYS, "gathered": history}
    plan |= {"tap_bias": stages.floats(channels), "skip": stages.floats(HEADS), "out_norm": stages.new_norm(columns)}
    plan |= {"norm_width": columns // GROUPS, "norm_weights": columns}
    stages.write(rows, 0)

    convolved = batch.convolve(plan, mixed, history)
    values = batch.heads(convolved, 0, HEADS, size)
    rates = (rates + plan["rate_bias"]).reshape(batch.sequences, batch.steps, HEADS)
    keys, queries = (batch.groups(convolved, columns + first) for first in (0, KEYS))
    order = np.arange(batch.sequences, dtype=np.int32)
    read = batch.scan(plan, "ssm_scan", state, values, rates, batch.decay(plan)[:, None], keys, queries, order)
    if fault != "skip":
        read = read + (values * plan["skip"][:, None]).reshape(read.shape)
    read, gate = (each.reshape(batch.tokens, GROUPS, -1) for each in (read, cpu.each("silu", gate)))
    norm = plan["out_norm"] | {"weight": plan["out_norm"]["weight"].reshape(GROUPS, -1)}
    late = fault == "gate and norm in turn"
    batch.finish(plan, stages.norm(read, norm) * gate if late else stages.norm(read * gate, norm))
    return plan, {}


each_mixer = pytest.mark.parametrize("mixer", [delta_net, mamba])


@each_mixer
@pytest.mark.parametrize(
    ("sequences", "steps", "snapshots"), [(9, 1, 1), (2, 4, 3), (3, 2, 4), (3, 15, 1), (1, 140, 4)]
)
def test_agrees_with_the_cpu(stages, mixer, sequences, steps, snapshots):
    report = stages.judge(*mixer(Batch(stages, sequences, steps, snapshots)))
    products = {"norm", "rounding", *(f"product-{number}" for number in range(1, 5))}
    assert set(report) == ENDS | (products if mixer is delta_net else set())
    assert all(stage["checked"] and not stage["bad"] for stage in report.values()), report
    assert 0 < report["mixer"]["worst"] < 1e-4


@each_mixer
@pytest.mark.parametrize(
    ("fault", "red"),
    [
        ("not zeroed", {"mixer", "state"}),
        ("source", {"mixer", "state"}),
        ("decay", {"mixer", "state"}),
        ("group", {"mixer", "state"}),
        ("gate and norm in turn", {"mixer"}),
        ("nan", {"mixer"}),
        ("state in turn", {"state"}),
        ("history in turn", {"history"}),
        ("no snapshot of the state", {"state"}),
        ("no snapshot of the history", {"history"}),
    ],
)
def test_a_fault_is_red_in_its_own_stages(stages, mixer, fault, red):
    # The oldest of these snapshots has none of the history that the sequence started from.
    assert stages.red(*mixer(Batch(stages, snapshots=2, fault=fault))) == red


def test_mamba_needs_its_skip(stages):
    assert stages.red(*mamba(Batch(stages, fault="skip"))) == {"mixer"}


@pytest.mark.parametrize(("fault", "red"), [(None, set()), ("scale", {"product-2"}), ("rounded rates", {"product-3"})])
def test_the_delta_nets_products_of_floats_read_the_unrounded_rows(stages, fault, red):
    assert stages.red(*delta_net(Batch(stages, fault=fault), float_rates=True)) == red
