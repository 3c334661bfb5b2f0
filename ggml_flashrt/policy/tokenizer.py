"""PaliGemma's tokenizer, as a SentencePiece model or as a tokenizer.json."""

from collections.abc import Callable
from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.overwrites import note_input
from ggml_flashrt.policy.extra import extra

BOS = "<bos>"
FILE_NAMES = ("tokenizer.model", "tokenizer.json")
WHERE = "give --tokenizer the tokenizer.model or tokenizer.json of google/paligemma-3b-pt-224"
MOST_BYTES = 128 << 20  # the real ones have 4 and 35 MB


class Tokenizer:
    def __init__(self, data: bytes) -> None:
        """Raises ValueError for what is neither kind."""
        self.encode: Callable[[str], list[int]]
        if data.removeprefix(b"\xef\xbb\xbf").startswith(b"{"):
            self._load_json(data.decode("utf-8-sig"))
        else:
            self._load_sentencepiece(data)
        if self.bos is None:
            raise ValueError(f"it has no {BOS} token")

    def _load_json(self, text: str) -> None:
        library = extra("tokenizers")
        try:
            tokenizer = library.Tokenizer.from_str(text)
        except Exception as error:  # the library raises no narrower kind
            raise ValueError(error) from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.encode = lambda text: tokenizer.encode(text, add_special_tokens=False).ids
        self.bos, self.size = tokenizer.token_to_id(BOS), tokenizer.get_vocab_size(with_added_tokens=False)

    def _load_sentencepiece(self, data: bytes) -> None:
        processor = extra("sentencepiece").SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(data)
        except RuntimeError as error:
            raise ValueError("it is neither SentencePiece nor JSON") from error
        self.encode, self.size = processor.encode, processor.get_piece_size()
        self.bos = None if processor.is_unknown(bos := processor.piece_to_id(BOS)) else bos


def read_tokenizer(given: Path | None, checkpoint: Path, vocabulary: int) -> bytes:
    """The file `given`, the one in the folder `given`, or else the checkpoint's own."""
    folders = [given] if given else [checkpoint / "tokenizer", checkpoint]
    places = [place for folder in folders for place in (folder, *(folder / name for name in FILE_NAMES))]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise UserError(f"there is no tokenizer in {given or checkpoint}; {WHERE}.")
    note_input(path)
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"it has more than {MOST_BYTES >> 20} MiB")
        size = Tokenizer(data := path.read_bytes()).size
        if not 0.9 * vocabulary <= size <= vocabulary:  # a model may have spare rows
            raise ValueError(f"it has {size:,} tokens, and the model {vocabulary:,}")
    except ValueError as error:
        raise UserError(f"{path} is not this model's tokenizer, as {error}; {WHERE}.") from error
    return data
