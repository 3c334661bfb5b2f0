"""The header that `serve` remembers."""

import gguf
import numpy as np
import pytest

from ggml_flashrt.errors import UserError
from ggml_flashrt.serving import model
from ggml_flashrt.serving.defaults import has_experts


def test_it_is_read_once_and_again_when_any_shard_changes(empty_cache, tmp_path, monkeypatch):
    writer = gguf.GGUFWriter(tmp_path / "a [b].gguf", "llama", split_max_tensors=1)
    writer.add_expert_count(4)
    for name in ("one", "two"):
        writer.add_tensor(name, np.ones(64, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second = sorted(tmp_path.glob("*.gguf"))

    outline = model.outline(first)
    assert has_experts(outline) and outline.files == (first, second)
    with monkeypatch.context() as patch:
        patch.delattr(model, "check_model")
        assert model.outline(first) == outline
    second.write_bytes(second.read_bytes()[:-100])
    with pytest.raises(UserError, match="cut off"):
        model.outline(first)
    second.unlink()
    with pytest.raises(UserError, match="is missing"):
        model.outline(first)
