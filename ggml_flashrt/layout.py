"""Where the project's own files are."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# A wheel carries the checkout's other files in this folder; pyproject.toml lists them.
PACKAGED_PROJECT = PACKAGE / "project"
INSTALLED = PACKAGED_PROJECT.is_dir()
PROJECT = PACKAGED_PROJECT if INSTALLED else PACKAGE.parent
CSRC = PROJECT / "ggml_flashrt" / "csrc"
POLICY_SOURCES = PROJECT / "ggml_flashrt" / "policy" / "native"
CMAKE_LISTS = PROJECT / "CMakeLists.txt"
HOST = PROJECT / "hosts" / "llama.cpp"
PIN = HOST / "PIN"
PATCHES = HOST / "patches"
# Exists only in an unpacked bundle.
PREBUILT = PROJECT / "prebuilt"


def native_sources() -> list[Path]:
    """The folders of our own C++ and CUDA."""
    return [CSRC, POLICY_SOURCES]
