"""Seeded random graphs. A recipe describes the nodes that a window takes, and a sketch departs from them by chance."""

import ctypes
from contextlib import contextmanager

import numpy as np
from gguf import GGMLQuantizationType as Type

from ggml_flashrt.host.ggml import new_graph
from ggml_flashrt.models import nvfp4

TOKENS = (1, 1, 1, 1, 2, 3, 9, 127, 128, 129, 140)
F8_E4M3 = 43  # ggml's number for it, which the gguf package lacks
FORMATS = (Type.NVFP4, Type.Q8_0, Type.MXFP4, Type.BF16, F8_E4M3, Type.F16, Type.F32, Type.Q4_K, Type.Q5_K, Type.Q6_K)
K_QUANTS = FORMATS[-3:]  # for widths that are multiples of 256
ACTIVATIONS = ("swiglu", "geglu", "swiglu_oai", "relu_squared")
VIEWS = ("reshape", "view", "permute")


def shape(tensor):
    return tuple(tensor.ne[::-1])


class Sketch:
    def __init__(self, graph, seed):
        self.graph = graph
        self.random = np.random.default_rng(seed)
        self.tokens = self.pick(*TOKENS)
        self.format = self.pick(Type.NVFP4, Type.NVFP4, *FORMATS)
        self.activation = self.pick("swiglu", *ACTIVATIONS)
        self.oddities = []
        self.outputs = []
        self.trips_cuda = False  # stock's CUDA backend claims to support the graph, but faults or overruns
        self._oddness = self.pick(0, 0.004, 0.012, 0.03)
        self._has_expert_bias = False
        self._nodes = []
        self._read_later = []

    def fix(self, tokens, kind):
        """Leave neither these nor any departure to chance."""
        self.tokens, self.format, self._oddness = tokens, kind, 0

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def width(self, *choices):
        """One that the format's blocks divide."""
        return -(-self.pick(*choices) // 256) * 256 if self.format in K_QUANTS else self.pick(*choices)

    def coin(self):
        return self.pick(False, True)

    def odd(self, name, weight=4):
        """Whether to depart from the usual graph in this way."""
        if departs := self.random.random() < weight * self._oddness:
            self.oddities.append(name)
        return departs

    def floats(self, *sizes):
        return self.random.standard_normal(sizes, np.float32)

    def factors(self, *sizes):
        return self.random.uniform(0.5, 2, sizes).astype(np.float32)

    def computed(self, values):
        """An earlier node's values, whose memory the allocator may hand on."""
        return self.graph.expand(self.graph.op("dup", self.graph.input(values)))

    def rows(self, *sizes):
        values = self.floats(*sizes)
        if self.odd("an all-zero row", 8):
            values[-1] = 0
        return self.computed(values)

    def matrix(self, *sizes):
        """Weights that keep the size of their input. `sizes` end with the width."""
        kind = self.pick(*FORMATS, Type.Q4_0) if self.odd("weights of another format", 8) else self.format
        kind = self.format if sizes[-1] % 64 else kind
        if kind != Type.NVFP4 and (kind not in K_QUANTS or sizes[-1] % 256 == 0):
            return self.graph.encoded(self.floats(*sizes) / sizes[-1] ** 0.5, kind)
        groups = np.prod(sizes) // nvfp4.GROUP
        scales = nvfp4.nearest_scale(self.factors(groups) / (3.5 * sizes[-1] ** 0.5))
        if self.odd("scale bytes 0x00 and 0x7F"):
            scales[::7], scales[3::7] = 0x00, 0x7F
        codes = self.random.integers(16, size=np.prod(sizes), dtype=np.uint8)
        blocks = nvfp4.pack(scales, codes).reshape(*sizes[:-1], -1)
        if len(sizes) == 2 and self.odd("every other row of the weights", 1):
            whole = self.graph.weight(blocks.repeat(2, axis=0), Type.NVFP4)
            return self.graph.op("view_2d", whole, sizes[1], sizes[0], 2 * whole.nb[1], whole.nb[1])
        return self.graph.weight(blocks, Type.NVFP4)

    def strided(self, tensor):
        """By chance, the same values in a view whose rows have gaps or are misaligned."""
        if not self.odd("a strided operand"):
            return tensor
        before, after = self.pick((0, 4), (4, 0), (1, 3))
        self.trips_cuda |= before == 1
        padded = self.graph.expand(self.graph.op("pad_ext", tensor, before, after, *[0] * 6))
        return self.graph.op("view_4d", padded, *tensor.ne, *padded.nb[1:], 4 * before)

    def op(self, name, *arguments):
        """A node, whose operands and readers may not be those that the recipe asked for."""
        arguments = [self._operand(name, each) if self._is_computed(each) else each for each in arguments]
        if name in ("add", "mul") and shape(arguments[0]) == shape(arguments[1]) and self.odd(f"swapped {name}"):
            arguments.reverse()
        self._has_expert_bias |= name == "add_id"
        node = self.graph.op(name, *arguments)
        if node.type != Type.F32 or not self._is_contiguous(node):
            return node
        self._nodes.append(node)
        if self.odd(f"{name} has another reader", 1):
            self._read_later.append(node)
        if not name.startswith(VIEWS) and self.odd(f"{name} is an output", 0.5):
            self.output(node)
        return self.graph.op("scale", node, 0.75) if self.odd(f"a node after {name}", 0.5) else node

    def output(self, tensor):
        self.outputs.append(self.graph.output(tensor))

    def finish(self):
        if self._has_expert_bias:  # its fusion asserts that such a bias is added to the node before
            self.trips_cuda |= any(name.endswith("reads another tensor") for name in self.oddities)
        for node in self._read_later:
            self.output(self.graph.op("neg", node))

    def _is_contiguous(self, tensor):
        return self.graph.call("is_contiguous", tensor, returns=ctypes.c_bool)

    def _is_computed(self, argument):
        return any(argument is node for node in self._nodes)

    def _operand(self, name, tensor):
        if not self.odd(f"{name} reads another tensor", 1):
            return tensor
        self.graph.expand(tensor)
        relatives = [node for node in self._nodes if shape(node) == shape(tensor) and node is not tensor]
        if relatives and self.coin():
            return self.pick(*relatives)
        return self.graph.input(self.factors(*shape(tensor)))


@contextmanager
def sketched(build, recipe, seed, cpu=False):
    """The allocated graph of a seed. In one of three, nodes share memory as the allocator sees fit."""
    with new_graph(build, cpu) as graph:
        sketch = Sketch(graph, seed)
        recipe(sketch)
        sketch.finish()
        graph.allocate(reuse=seed % 3 == 0)
        yield sketch
