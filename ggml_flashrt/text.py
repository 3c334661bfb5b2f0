"""Real text for the checks. The built-in kinds come from Python's standard library, so they need no download."""

import sysconfig
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

from ggml_flashrt.errors import UserError
from ggml_flashrt.overwrites import note_input

CODE_CHARACTERS = 2_000_000
PASSAGE_CHARACTERS = 600
OTHER_SCRIPTS = (
    "Die Größe des Speichers begrenzt den Durchsatz. La mémoire limite le débit. "
    "Пропускная способность памяти ограничивает скорость. 内存带宽限制了速度。メモリ帯域が速度を決める。 "
    "3.14159 ≈ π, ½ ≠ ⅓ 🙂\n"
)


@cache
def code_text() -> str:
    text = ""
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        text += module.read_text(encoding="utf-8")
        if len(text) >= CODE_CHARACTERS:
            break
    return text


@cache
def mixed_text() -> str:
    """Passages of prose and of code in turn, so that even a short run meets both, after a few other scripts."""
    sources = ("\n".join(topics.values()), code_text())
    starts = range(0, min(map(len, sources)), PASSAGE_CHARACTERS)
    passages = (source[start : start + PASSAGE_CHARACTERS] for start in starts for source in sources)
    return OTHER_SCRIPTS + "\n".join(passages)


def read_text_file(path: Path) -> str:
    """A user's text, the same with or without a byte-order mark and with any line endings."""
    note_input(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; give the path of a text file.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8.") from error
    if "\0" in text:
        raise UserError(f"{path} holds NUL bytes, as UTF-16 and binary files do; save it as UTF-8 text.")
    if not text.strip():
        raise UserError(f"{path} holds no text; give a file with some.")
    return text
