import itertools
import os
import struct

import gguf
import numpy as np
import pytest

from ggml_flashrt.errors import UserError
from ggml_flashrt.models.inspect import check_model

TENSORS = {"a.weight": np.ones((3, 64)), "b.weight": np.ones((2, 3, 32)), "c.weight": np.ones(8)}


def test_agrees_with_the_gguf_package(float_gguf):
    def add_keys(writer):
        writer.add_custom_alignment(256)
        writer.add_array("words", ["one", "", "três"])
        writer.add_array("numbers", [1.5, 2.5])

    path = float_gguf(TENSORS, "flint", "Q8_0", add_keys)
    model = check_model(path)
    assert model.architecture == "flint"
    assert [(t.name, t.type, t.shape, t.offset, t.nbytes) for t in model.tensors] == [
        (t.name, t.tensor_type.name, tuple(t.shape), t.data_offset, t.n_bytes) for t in gguf.GGUFReader(path).tensors
    ]


def test_a_cut_at_any_byte_is_refused(float_gguf):
    path = float_gguf(TENSORS, kind="Q8_0")
    for size in reversed(range(4, path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(UserError, match="cut off"):
            check_model(path)


def test_a_damaged_header_byte_raises_only_user_errors(float_gguf):
    path = float_gguf(TENSORS, add_keys=lambda writer: writer.add_array("words", ["one", "two"]))
    whole = path.read_bytes()
    refused = 0
    for position in range(check_model(path).tensors[0].offset):
        path.write_bytes(whole[:position] + b"\xff" + whole[position + 1 :])
        try:
            check_model(path)
        except UserError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (struct.pack("<Q", 8) + b'{"a":{}}', "safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "not a GGUF"),
        (b"GGUF" + struct.pack(">IQQ", 3, 1, 1), "little-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "holds no model"),
        (b"GGUF" + struct.pack("<IQQ", 3, 9, 9) + bytes(4096), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names_what_the_file_is(tmp_path, content, cause):
    path = tmp_path / "model.gguf"
    path.write_bytes(content)
    with pytest.raises(UserError, match=cause):
        check_model(path)


def test_missing_file_and_folders(tmp_path):
    with pytest.raises(UserError, match="No such file"):
        check_model(tmp_path / "model.gguf")
    with pytest.raises(UserError, match="is a folder;"):
        check_model(tmp_path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(UserError, match=r"folder of safetensors.*ggml-flashrt quantize"):
        check_model(tmp_path)


def test_shards(float_gguf, tmp_path):
    first = float_gguf(TENSORS, split_max_tensors=1)
    model = check_model(first)
    assert [tensor.name for tensor in model.tensors] == list(TENSORS)
    assert [tensor.file for tensor in model.tensors] == sorted(tmp_path.iterdir())

    with pytest.raises(UserError, match=f"not the first.*{first.name}"):
        check_model(model.files[1])
    os.truncate(model.files[2], model.tensors[2].offset)
    with pytest.raises(UserError, match=r"00003-of-00003\.gguf is cut off"):
        check_model(first)
    model.files[1].unlink()
    with pytest.raises(UserError, match=r"00002-of-00003\.gguf is missing"):
        check_model(first)
    with pytest.raises(UserError, match="restore their names"):
        check_model(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(("copied", "replaced"), list(itertools.permutations(range(3), 2)))
def test_a_copy_of_one_shard_is_not_taken_for_another(float_gguf, copied, replaced):
    files = check_model(float_gguf(TENSORS, split_max_tensors=1)).files
    files[replaced].write_bytes(files[copied].read_bytes())
    with pytest.raises(UserError, match=f"{files[replaced].name} is named as shard {replaced + 1} .* {copied + 1};"):
        check_model(files[0])


@pytest.mark.parametrize(
    ("names", "size", "cause"),
    [
        ("abcde", 0, "split.count differs"),  # a whole model
        ("abcde", 1, "split.count differs"),
        ("abcdef", 2, "split.tensors.count differs"),
        ("cdabe", 2, "00002-of-00003.gguf holds a as does source-00001"),
    ],
)
def test_a_shard_of_another_model_is_refused(float_gguf, names, size, cause):
    other = check_model(float_gguf(dict.fromkeys(names, np.ones(8)), split_max_tensors=size)).files[:2][-1].read_bytes()
    files = check_model(float_gguf(dict.fromkeys("abcde", np.ones(8)), split_max_tensors=2)).files
    files[1].write_bytes(other)
    with pytest.raises(UserError, match=cause):
        check_model(files[0])


def test_shards_of_two_splittings_of_one_model_are_refused(float_gguf):
    tensors = dict.fromkeys("abcde", np.ones(8))
    last = check_model(float_gguf(tensors, split_max_tensors=4)).files[1].read_bytes()
    files = check_model(float_gguf(tensors, split_max_tensors=3)).files
    files[1].write_bytes(last)
    with pytest.raises(UserError, match="hold 4 tensors, not 5"):
        check_model(files[0])


def test_a_damaged_shard_is_named(float_gguf):
    files = check_model(float_gguf(TENSORS, split_max_tensors=1)).files
    files[1].write_bytes(files[1].read_bytes()[:24] + bytes(4096))
    with pytest.raises(UserError, match=f"{files[1].name} has a damaged"):
        check_model(files[0])


def test_one_file_with_a_tensor_twice_is_refused(float_gguf):
    path = float_gguf(TENSORS)
    path.write_bytes(path.read_bytes().replace(b"b.weight", b"a.weight"))
    with pytest.raises(UserError, match=r"holds a\.weight twice"):
        check_model(path)
