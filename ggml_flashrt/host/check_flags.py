"""The llama-server flags and variables that a check cannot honour, and so refuses."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.overwrites import note_input, note_output

ANOTHER_MODEL = "would serve another model than the one that is recorded; give the check that model with -m"
OWN_ADDRESS = "has no effect, as a check's server listens on a loopback port of its own; leave it out"
SHUTS_OUT = "would keep the check from its server; leave it out"
FLAGS = {
    r"-m|--model|-mu|--model-url|-dr|--docker-repo|-hf[rf]?|--hf-(repo|file)|--models-(dir|preset)": ANOTHER_MODEL,
    r"--fim-qwen-.*|--(embd|gpt-oss|vision)-.*-default": ANOTHER_MODEL,
    r"--host|--port": OWN_ADDRESS,
    r"--api-(key|key-file|prefix)|--ssl-(key|cert)-file|--log-disable": SHUTS_OUT,
}
VARIABLES = {
    r"LLAMA_ARG_(MODEL|MODEL_URL|DOCKER_REPO|HF_REPO|HF_FILE|MODELS_DIR|MODELS_PRESET)": ANOTHER_MODEL,
    r"LLAMA_ARG_(HOST|PORT)": OWN_ADDRESS,
    r"LLAMA_API_KEY|LLAMA_ARG_(API_KEY_FILE|API_PREFIX|SSL_KEY_FILE|SSL_CERT_FILE)": SHUTS_OUT,
}
WRITES_A_FILE = ("--log-file", "-lcd", "--lookup-cache-dynamic")


def require_check_flags(flags: Sequence[str]) -> None:
    # llama.cpp reads `_` as `-` in a long flag.
    words = [word.replace("_", "-") if word.startswith("--") else word for word in flags]
    _refuse("the server flag", words, FLAGS)
    for flag, value in pairwise(words):
        if flag in WRITES_A_FILE:
            note_output(Path(value), flag)
        elif flag.startswith("-"):
            note_files(value, flag)


def require_check_variables(names: Iterable[str]) -> None:
    _refuse("--set", names, VARIABLES)


def note_files(value: str, user: str) -> None:
    """A value may name a file, or list several, as in `a.gguf:0.5,b.gguf:1`."""
    for name in filter(None, {value, *re.split("[,:]", value)}):
        note_input(Path(name), user)


def _refuse(kind: str, words: Iterable[str], reasons: dict[str, str]) -> None:
    for word in words:
        for pattern, reason in reasons.items():
            if re.fullmatch(pattern, word):
                raise UserError(f"{kind} {word} {reason}.")
