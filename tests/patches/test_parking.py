"""Graphs that a scheduler parks and takes up again, against a scheduler that allocates a new graph for each step."""

import ctypes
from collections import Counter
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from random import Random
from typing import Any

import pytest

from ggml_flashrt.host.builds import Builds

LOST, MISPLACED, READY = range(3)  # ggml_parked_state
F32 = 0
# Lengths of chain and of row. Graphs of one chain share a plan while they fit it, and the last needs a larger buffer.
SHAPES = [(3, 64), (3, 256), (3, 1024), (5, 64), (5, 512), (4, 8192)]
Call = Callable[..., Any]


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


@pytest.fixture
def call(host: Builds) -> Iterator[Call]:
    """A function that calls one of ggml's by its name. It returns a pointer, and frees what was made at the end."""
    library = ctypes.CDLL(str(host.flashrt / "libggml-cpu.so"))
    frees = {"init": "free", "backend_cpu_init": "backend_free", "backend_sched_new": "backend_sched_free"}
    frees["backend_sched_new_bay"] = "backend_sched_free"
    made = []

    def call_ggml(name: str, *arguments: object, result: type = c_void_p) -> Any:
        function = library[f"ggml_{name}"]
        function.restype = result
        value = function(*arguments)
        value = c_void_p(value) if result is c_void_p else value
        made.extend([(frees[name], value)] if name in frees else [])
        return value

    yield call_ggml
    for name, value in reversed(made):
        call_ggml(name, value)


def allocated(call: Call, sched: c_void_p, chain: int, row: int) -> list[c_void_p]:
    """The tensors of a new graph. Each stays alive for two more, so that a plan has several places."""
    context = call("init", InitParams(1 << 17, None, True))
    tensors = [call("new_tensor_1d", context, F32, c_int64(row)) for _ in range(2)]
    for _ in range(chain):
        tensors.append(call("concat", context, tensors[-1], tensors[-2], 0))
    graph = call("new_graph", context)
    call("build_forward_expand", graph, tensors[-1])
    call("backend_sched_reset", sched)
    assert call("backend_sched_alloc_graph", sched, graph, result=c_bool)
    return tensors


def places(call: Call, tensors: list[c_void_p]) -> list[int]:
    addresses = [call("get_data", tensor).value for tensor in tensors]
    return [address - min(addresses) for address in addresses]


def test_a_parked_graph_lies_where_a_new_one_would(call: Call) -> None:
    backends = (c_void_p * 1)(call("backend_cpu_init"))
    plain, parking = (call("backend_sched_new", backends, None, 1, c_size_t(64), False, False) for _ in range(2))
    random, seen = Random(0), Counter()
    active = (SHAPES[0], allocated(call, parking, *SHAPES[0]))
    allocated(call, plain, *SHAPES[0])
    bays = [[call("backend_sched_new_bay", parking), (None, [])] for _ in range(5)]
    for step in range(400):
        shape = random.choice([other for other in SHAPES[: 5 + (step > 200)] if other != active[0]])
        bay = next((bay for bay in bays if bay[1][0] == shape), None)
        state = call("backend_sched_parked_state", parking, bay[0], result=c_int) if bay else LOST
        seen[state, bool(bay)] += 1
        bay = bay or next((bay for bay in bays if not bay[1][0]), random.choice(bays))
        call("backend_sched_exchange", parking, bay[0], state)
        active, bay[1] = bay[1], active
        if state == LOST:
            active = (shape, allocated(call, parking, *shape))
        elif state == MISPLACED:
            assert call("backend_sched_refit", parking, None, c_size_t(0), result=c_bool)
        assert places(call, active[1]) == places(call, allocated(call, plain, *shape)), step
    assert seen[READY, True] > 100 and seen[MISPLACED, True] > 20 and seen[LOST, True] >= 4, seen
