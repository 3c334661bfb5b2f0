"""A stand-in for the GPU: ggml's CPU backend computes each stage, and the probe runs the reference on the result."""

import ctypes
import json
import re
from contextlib import contextmanager

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quantize

from ggml_flashrt.host.probe import Probe
from ggml_flashrt.models.encoder import encode_blocks, matrix_scale

TYPES = {np.dtype(np.float32): Type.F32, np.dtype(np.float16): Type.F16, np.dtype(np.int32): Type.I32}
POINTER = ctypes.c_void_p


class InitParameters(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", POINTER), ("no_alloc", ctypes.c_bool))


class Cpu:
    """ggml's operations on numpy arrays, one at a time."""

    def __init__(self, build):
        self.library = ctypes.CDLL(str(build / "libggml-cpu.so"))

    def call(self, name, *arguments):
        function = getattr(self.library, f"ggml_{name}")
        function.restype = POINTER
        return POINTER(function(*(ctypes.c_float(a) if isinstance(a, float) else a for a in arguments)))

    def __call__(self, name, shape, *arguments, dtype=np.float32, sinks=None):
        """The result of `ggml_<name>`, which has this shape."""
        with self._context() as context:
            operands = (self._tensor(context, a) if isinstance(a, np.ndarray) else a for a in arguments)
            node = self.call(name, context, *operands)
            if sinks is not None:
                self.call("flash_attn_ext_add_sinks", node, self._tensor(context, sinks))
            graph = self.call("new_graph", context)
            self.call("build_forward_expand", graph, node)
            self.call("graph_compute_with_ctx", context, graph, 1)
            data = ctypes.string_at(self.call("get_data", node), self.call("nbytes", node).value)
        return np.frombuffer(data, dtype).reshape(shape).copy()

    def each(self, name, first, *others):
        """An operation whose result has the shape of its first operand."""
        return self(name, first.shape, first, *others)

    @contextmanager
    def _context(self):
        context = self.call("init", InitParameters(64 << 20, None, False))
        yield context
        self.call("free", context)

    def _tensor(self, context, array):
        sizes = (ctypes.c_int64 * array.ndim)(*reversed(array.shape))
        tensor = self.call("new_tensor", context, int(TYPES[array.dtype]), array.ndim, sizes)
        ctypes.memmove(self.call("get_data", tensor), array.tobytes(), array.nbytes)
        return tensor


class Stages:
    """Random operands, the steps that windows share, and the reference's verdict on them.

    Plans and traces are dictionaries with the C++ field names, and arrays in place of pointers.
    """

    def __init__(self, cpu, probe):
        self.cpu = cpu
        self.random = np.random.default_rng(0)
        self._probe = probe
        self._writes = []

    def floats(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def new_norm(self, width):
        return {"weight": 1 + self.floats(width) / 4, "eps": 0.01}

    def new_matrix(self, rows, width, experts=1, bias=True, scale=True):
        values = self.floats(experts * rows, width) / np.float32(width**0.5)
        common = matrix_scale(np.abs(values).max()) if scale else np.float32(1)
        return {
            "data": encode_blocks(values, common),
            "scale": common * self.random.uniform(0.5, 2, experts).astype(np.float32) if scale else None,
            "bias": self.floats(experts, rows) if bias else None,
            "width": width,
            "rows": rows,
            "format": Type.NVFP4,
        }

    def new_merge(self, *shape):
        """A scaled merge whose output replaces its residual."""
        residual = self.floats(*shape)
        return {"out": residual, "residual": residual, "scaled": True, "affine": {"factor": 0.22, "offset": 0.5}}

    def norm(self, x, norm):
        return self.cpu.each("mul", self.cpu.each("rms_norm", x, norm["eps"]), norm["weight"])

    def bf16(self, values):
        return quantize(values, Type.BF16).view(np.uint16)

    def widen(self, bits):
        return dequantize(bits.view(np.uint8), Type.BF16)

    def stage(self, rows, fault=None):
        """The traced form of rows, whose first axis is the tokens, and their rounded values."""
        bits = (rows.view(np.uint32) >> 16).astype(np.uint16) if fault == "truncate" else self.bf16(rows)
        places = np.empty(rows.shape[-1], np.int32)
        width = self._probe.frt_staged_order(len(rows), len(places), POINTER(places.ctypes.data))
        staged = np.full((*rows.shape[:-1], width), 0xFFFF, np.uint16)  # gaps hold NaNs
        staged[..., places] = bits
        return {"exact": rows, "staged": staged}, self.widen(bits)

    def project(self, matrix, x, ids=None, fault=None):
        """Weights go in as F32, since ggml would round activations to q8_0 for NVFP4."""
        rows, width = matrix["rows"], matrix["width"]
        weights = dequantize(matrix["data"], Type.NVFP4).reshape(-1, rows, width)
        if matrix["scale"] is not None:
            weights = self.cpu.each("mul", weights, matrix["scale"][:, None, None])
        if fault == "scale":
            weights *= 1.01
        if ids is None:
            out = self.cpu("mul_mat", (len(x), rows), weights, x)
            return out if matrix["bias"] is None else self.cpu.each("add", out, matrix["bias"])
        if fault == "expert":
            ids = ids.copy()
            ids[-1, :2] = ids[-1, 1::-1]
        out = self.cpu("mul_mat_id", (*ids.shape, rows), weights, x.reshape(len(ids), -1, width), ids)
        return out if matrix["bias"] is None else self.cpu.each("add_id", out, matrix["bias"], ids)

    def merge(self, merge, values, fault=None):
        if merge.get("scaled"):
            values = self.cpu.each("scale_bias", values, *merge["affine"].values())
        if "residual" in merge and fault != "residual":
            values = self.cpu.each("add", values, merge["residual"])
        self.write(merge["out"], values, fault)

    def write(self, array, values, fault=None):
        """Have the window store `values` when it runs. The faults "nan" and "first" spoil one of them."""
        values = np.array(np.broadcast_to(values, array.shape))
        if fault == "nan":
            values.flat[-1] = np.nan
        if fault == "first":
            values.flat[0] += 0.1
        self._writes.append((array, values))

    def judge(self, plan, trace):
        """Run the window under the reference. Returns each stage's numbers, such as `bad`."""

        def window():
            for array, values in self._writes:
                array[...] = values

        texts = [json.dumps(part, default=lambda array: array.ctypes.data).encode() for part in (plan, trace)]
        report = json.loads(self._probe.frt_reference_check(*texts, 0, ctypes.CFUNCTYPE(None)(window)))
        return {
            stage["name"]: stage | {key: float(value) for key, value in re.findall(r"(\w+) (\S+)", stage["text"])}
            for stage in report
        }

    def red(self, plan, trace):
        """The stages that have a bad value."""
        report = self.judge(plan, trace)
        assert all(stage["checked"] for stage in report.values())
        return {name for name, stage in report.items() if stage["bad"]}


@pytest.fixture
def stages(host):
    probe = Probe(host.probe).library
    probe.frt_reference_check.restype = ctypes.c_char_p
    return Stages(Cpu(host.flashrt), probe)
