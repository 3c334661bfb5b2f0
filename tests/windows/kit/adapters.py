"""A random LoRA adapter and control vector for a model, and switching them in a context."""

import ctypes
import os

import numpy as np
from gguf import GGUFWriter, Keys

from ggml_flashrt.models.inspect import check_model

RANK = 4


def write_lora(model_path, out):
    """An adapter for every NVFP4 tensor in the model's last two blocks."""
    model, random = check_model(model_path), np.random.default_rng(0)
    tensors = [tensor for tensor in model.tensors if tensor.type == "NVFP4" and tensor.name.startswith("blk.")]
    last = max(int(tensor.name.split(".")[1]) for tensor in tensors)
    writer = GGUFWriter(out, model.architecture)
    writer.add_type("adapter")
    writer.add_string(Keys.Adapter.TYPE, "lora")
    for tensor in tensors:
        if int(tensor.name.split(".")[1]) >= last - 1:
            width, rows, *experts = tensor.shape
            for half, shape in (("a", (RANK, width)), ("b", (rows, RANK))):
                values = random.normal(0, 0.5 / shape[1] ** 0.5, (*experts, *shape))
                writer.add_tensor(f"{tensor.name}.lora_{half}", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


class Adapters:
    """The model frees the adapter."""

    def __init__(self, model, lora_path):
        self._llama = llama = model.llama
        lora = llama.llama_adapter_lora_init(model.handle, os.fsencode(lora_path))
        assert lora
        self._loras = (llama.llama_adapter_lora_p_ctypes * 1)(lora)
        sizes = (llama.llama_model_n_layer(model.handle), llama.llama_model_n_embd(model.handle))
        self._vectors = np.random.default_rng(1).normal(0, 0.3, sizes).astype(np.float32)

    def switch(self, context, lora, vector):
        layers, width = self._vectors.shape
        data = self._vectors.ctypes.data_as(ctypes.POINTER(ctypes.c_float)) if vector else None
        assert not self._llama.llama_set_adapters_lora(context.handle, self._loras, lora, (ctypes.c_float * 1)(1))
        assert not self._llama.llama_set_adapter_cvec(context.handle, data, self._vectors.size, width, 1, layers)
