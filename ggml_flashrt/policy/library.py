"""The native library, libflashrt-policy.so, on the ggml of one of our builds."""

import ctypes
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.builds import SERVER, Builds, Targets

LIBRARY = "libflashrt-policy.so"
TARGETS = Targets(stock=(), flashrt=("flashrt-policy",))
WITH_STOCK = TARGETS | Targets(stock=SERVER.stock, flashrt=())
FOLDED_SWITCHES = {"FRT_FP8_MIN_TOKENS": "2"}  # a chunk is shorter than FP8 takes by default
_POINTER, _INT = ctypes.c_void_p, ctypes.c_int32
_FLOATS, _INTS = (np.ctypeslib.ndpointer(kind, flags="C") for kind in (np.float32, np.int32))


class _Options(ctypes.Structure):
    _fields_ = (("chunk", _INT), ("threads", _INT), ("cpu", ctypes.c_bool))


class Form(ctypes.Structure):
    """How the graphs are written and run; policy.h has the fields."""

    _fields_ = (("folded", ctypes.c_bool), ("measures", ctypes.c_bool), ("callback", _POINTER), ("state", _POINTER))


_Logger = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, _POINTER)

# The result, and then the parameters.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "frt_policy_error": (ctypes.c_char_p,),
    "frt_policy_open": (_POINTER, ctypes.c_char_p, _Options),
    "frt_policy_close": (None, _POINTER),
    "frt_policy_restart": (ctypes.c_bool, _POINTER, Form),
    "frt_policy_input_amax": (ctypes.c_char_p, _POINTER, _INT, ctypes.POINTER(ctypes.c_float)),
    "ggml_log_get": (None, _POINTER, _POINTER),
    "ggml_log_set": (None, _POINTER, _POINTER),
    "frt_policy_device": (ctypes.c_char_p, _POINTER),
    "frt_policy_infer": (ctypes.c_bool, _POINTER, _FLOATS, _INT, _INTS, _INT, _FLOATS, _FLOATS),
    "frt_policy_graph": (_POINTER, _POINTER, _INT, _INT),
    "frt_policy_graphs": (_INT, _POINTER),
    "ggml_graph_n_nodes": (_INT, _POINTER),
    "ggml_graph_node": (_POINTER, _POINTER, _INT),
}


def load_library(build: Path) -> ctypes.CDLL:
    """`build` is the `stock` or the `flashrt` of a `Builds`. A process can hold only one."""
    path = Builds(build.parent).flashrt / LIBRARY
    if not path.exists():
        raise UserError(f"{path} is missing; make the builds again with this version of ggml-flashrt.")
    # The loader gives the library whichever ggml the process has already.
    ggml, library = ctypes.CDLL(str(build / "libggml.so")), ctypes.CDLL(str(path))
    if len({ctypes.cast(each.ggml_backend_init_best, _POINTER).value for each in (ggml, library)}) > 1:
        raise RuntimeError(f"this process has already loaded another ggml than {build}")
    for name, (result, *parameters) in _SIGNATURES.items():
        if (function := getattr(library, name, None)) is None:
            raise UserError(f"{path} lacks {name}; make the builds again with this version of ggml-flashrt.")
        function.restype, function.argtypes = result, parameters
    return library


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    """Unlike `patch.dict`, it never empties the environment, which the program's other threads may be reading."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.update(before)
        for name in values.keys() - before:
            del os.environ[name]


class Network:
    """A loaded model, from prepared inputs to normalised actions. The caller vouches for the arrays' shapes."""

    def __init__(self, build: Path, path: Path, chunk: int = 0, threads: int | None = None, cpu: bool = False) -> None:
        self._library = load_library(build)
        options = _Options(chunk, threads or min(16, len(os.sched_getaffinity(0))), cpu)
        self._handle = self._checked(self._library.frt_policy_open(os.fsencode(path), options), f"load {path}")
        self._free = weakref.finalize(self, self._library.frt_policy_close, self._handle)
        self._free.atexit = False  # another thread may still be using it
        self.version: int = self._library.frt_policy_version()
        self.device: str = self._library.frt_policy_device(self._handle).decode()

    def close(self) -> None:
        self._free()

    def infer(self, pixels: np.ndarray, tokens: np.ndarray, noise: np.ndarray) -> np.ndarray:
        actions = np.empty_like(noise)
        done = self._library.frt_policy_infer(self._open(), pixels, len(pixels), tokens, len(tokens), noise, actions)
        self._checked(done, "run the policy")
        return actions

    def restart(self, form: Form, switches: Mapping[str, str] | None = None) -> str:
        """Start again on new backends, which see `switches`. Returns what ggml logged as the old ones ended."""
        defaults = {name: os.environ.get(name) or value for name, value in FOLDED_SWITCHES.items() if form.folded}
        pieces: list[bytes] = []
        collect, logger, its_state = _Logger(lambda _level, text, _state: pieces.append(text)), _POINTER(), _POINTER()
        self._library.ggml_log_get(ctypes.byref(logger), ctypes.byref(its_state))
        self._library.ggml_log_set(collect, None)
        try:
            with _variables({**defaults, **(switches or {})}):
                self._checked(self._library.frt_policy_restart(self._open(), form), "restart the policy")
        finally:
            self._library.ggml_log_set(logger, its_state)
        return b"".join(pieces).decode(errors="replace")

    def input_maxima(self) -> dict[str, float]:
        """By a weight's name, the amax of its input in the latest inference, if the form measures."""
        found: dict[str, float] = {}
        amax = ctypes.c_float()
        while name := self._library.frt_policy_input_amax(self._open(), len(found), amax):
            found[name.decode()] = amax.value
        return found

    def nodes(self, views: int, tokens: int) -> list[ctypes.c_void_p]:
        graph = self._checked(self._library.frt_policy_graph(self._open(), views, tokens), "build the graph")
        count = self._library.ggml_graph_n_nodes(graph)
        return [_POINTER(self._library.ggml_graph_node(graph, index)) for index in range(count)]

    @property
    def graphs_built(self) -> int:
        return self._library.frt_policy_graphs(self._open())

    def _open(self) -> int:
        if not self._free.alive:
            raise ValueError("the policy is closed")
        return self._handle

    def _checked(self, result: Any, job: str) -> Any:
        if not result:
            cause = self._library.frt_policy_error().decode(errors="replace")
            raise UserError(f"cannot {job}: {cause}; check the model, its options and the free memory.")
        return result
