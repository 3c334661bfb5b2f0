"""Where the project's own files are."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
PROJECT = PACKAGE.parent
CSRC = PACKAGE / "csrc"
CMAKE_LISTS = PROJECT / "CMakeLists.txt"
HOST = PROJECT / "hosts" / "llama.cpp"
PIN = HOST / "PIN"
PATCHES = HOST / "patches"
# Exists only in an unpacked bundle.
PREBUILT = PROJECT / "prebuilt"
