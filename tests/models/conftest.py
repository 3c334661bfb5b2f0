import re
from pathlib import Path

import gguf
import numpy as np
import pytest


@pytest.fixture
def float_gguf(tmp_path):
    """Write arrays as a GGUF file with the gguf package, so that the input owes nothing to our own writer."""

    def write(tensors, architecture="llama", kind="F32", add_keys=lambda writer: None, **options) -> Path:
        path = tmp_path / "source.gguf"
        writer = gguf.GGUFWriter(path, architecture, **options)
        add_keys(writer)
        for name, values in tensors.items():
            is_matrix = values.ndim > 1 and name.endswith(".weight") and not re.search("conv1d|ssm_norm", name)
            raw_type = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
            writer.add_tensor(name, gguf.quantize(values.astype(np.float32), raw_type), raw_dtype=raw_type)
        first_file = writer.format_shard_names(path)[0]
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return first_file

    return write


@pytest.fixture
def read_values():
    """Read a file's tensors as float32 with the gguf package."""

    def read(path) -> dict[str, np.ndarray]:
        return {
            tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors
        }

    return read


@pytest.fixture
def rng():
    return np.random.default_rng(0)
