"""Importing this lets a script run in place: in a checkout, or in a bundle with its own Python packages."""

import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
sys.path[1:1] = [str(PROJECT), str(PROJECT / "prebuilt" / "python")]
