"""The packages of the `policy` extra, imported on use, so that `synth` and the offline gates run without them."""

from importlib import import_module
from types import ModuleType

from ggml_flashrt.errors import UserError


class MissingExtra(UserError):
    pass


def extra(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise MissingExtra(f"the policy needs {name}; install the `policy` extra, as with EXTRAS=policy.") from error
