import shutil

import numpy as np
import pytest
from gguf import GGUFReader, quants

from ggml_flashrt.calibration import store, text_choice
from ggml_flashrt.host.build import PREBUILT_VARIABLE
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.presets import PRESETS


@pytest.fixture
def folder(host, tmp_path, monkeypatch):
    """A calibration folder of the test's own. In this process, the choice of products gets less text."""
    monkeypatch.setattr(text_choice, "TRIAL_TEXTS", 1)
    monkeypatch.setenv(PREBUILT_VARIABLE, str(host.root))
    monkeypatch.setenv(store.FOLDER_VARIABLE, str(tmp_path / "scales"))
    return tmp_path / "scales"


@pytest.fixture(scope="session")
def model(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="session")
def weights(model):
    return {tensor.name: quants.dequantize(tensor.data, tensor.tensor_type) for tensor in GGUFReader(model).tensors}


@pytest.fixture(scope="session")
def normed_embeddings(weights):
    rows = weights["token_embd.weight"]
    return rows / np.sqrt((rows**2).mean(1, keepdims=True) + PRESETS["llama-tiny"].rms_epsilon)


@pytest.fixture
def altered(model, tmp_path):
    """A function that gives a copy of the model, in which every byte of some tensors is `value`."""

    def alter(value, *names):
        path = shutil.copy(model, tmp_path / "altered.gguf")
        for tensor in check_model(path).tensors:
            if tensor.name in names:
                np.memmap(path, np.uint8, "r+", tensor.offset, tensor.nbytes)[:] = value
        return path

    return alter
