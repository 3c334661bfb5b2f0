import os
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

from ggml_flashrt.cli.models import quantize
from ggml_flashrt.errors import UserError
from ggml_flashrt.models.imatrix import read_imatrix
from ggml_flashrt.models.quantize import Options, quantize_model

QUERY = "blk.0.attn_q.weight"
EXPERTS = "blk.0.ffn_up_exps.weight"
# Each expert has its large inputs in another quarter of every group.
LARGE = np.arange(256) % 4 == np.arange(3)[:, None]
ENERGY = np.where(LARGE, 400.0, 1.0)


@pytest.fixture
def weights(rng):
    return {QUERY: rng.standard_normal((32, 256)), EXPERTS: rng.standard_normal((3, 32, 256))}


@pytest.fixture
def sums():
    return {
        f"{QUERY}.in_sum2": 3000 * ENERGY[:1],
        f"{QUERY}.counts": np.full((1, 1), 3000.0),
        f"{EXPERTS}.in_sum2": 1000 * ENERGY,
        f"{EXPERTS}.counts": np.full((3, 1), 1000.0),
    }


@pytest.fixture
def imatrix(float_gguf, tmp_path):
    return lambda sums, **options: float_gguf(sums, **options).rename(tmp_path / "imatrix")


@pytest.fixture
def old_imatrix(tmp_path):
    path = tmp_path / "imatrix.dat"
    entries = [
        struct.pack(f"<i{len(name)}sii{energy.size}f", len(name), name.encode(), 9, energy.size, *9 * energy.ravel())
        for name, energy in {QUERY: ENERGY[0], EXPERTS: ENERGY}.items()
    ]
    path.write_bytes(struct.pack("<i", 2) + b"".join(entries))
    return path


@pytest.fixture
def command(float_gguf, weights, tmp_path):
    def run(*options):
        return CliRunner().invoke(quantize, list(map(str, [float_gguf(weights), tmp_path / "out.gguf", *options])))

    return run


@pytest.fixture
def squared_errors(read_values, weights, tmp_path):
    """Of each column of each expert."""

    def read(name):
        values = read_values(tmp_path / "out.gguf")
        scales = values.get(name.replace(".weight", ".scale"), np.ones(1))
        return np.square(values[name] * scales[:, None, None] - weights[name]).mean(axis=1)

    return read


def test_each_expert_is_rounded_for_its_own_inputs(command, imatrix, old_imatrix, sums, squared_errors):
    for path in (imatrix(sums), old_imatrix):
        result = command("--imatrix", path)
        assert (result.exit_code, result.stderr) == (0, "")
        for errors, large in [*zip(squared_errors(EXPERTS), LARGE, strict=True), (squared_errors(QUERY)[0], LARGE[0])]:
            assert errors[large].mean() < 0.6 * errors[~large].mean()


def test_ggmls_quantizers_get_the_matrix(host, command, imatrix, sums, squared_errors):
    command("--imatrix", imatrix(sums), "--tensor-type=exps=q4_k")
    for errors, large in zip(squared_errors(EXPERTS), LARGE, strict=True):
        assert errors[large].mean() < 0.8 * errors[~large].mean()


def test_an_unused_expert_gets_the_average_of_the_others(command, imatrix, sums, squared_errors):
    sums[f"{EXPERTS}.in_sum2"][2] = sums[f"{EXPERTS}.counts"][2] = 0
    result = command("--imatrix", imatrix(sums))
    assert f"reached 1 expert matrices, such as some of {EXPERTS}" in result.stderr
    errors, large = squared_errors(EXPERTS)[2], LARGE[0] | LARGE[1]
    assert errors[large].mean() < 0.8 * errors[~large].mean() < 0.02


def test_a_weight_without_data_is_rounded_as_without_a_matrix(command, imatrix, sums, squared_errors):
    command()
    expected = squared_errors(EXPERTS)
    for partial in ({name: sums[name] for name in sums if QUERY in name}, sums | {f"{EXPERTS}.in_sum2": 0 * ENERGY}):
        assert f"no data for 1 of 2 weights, such as {EXPERTS}" in command("--imatrix", imatrix(partial)).stderr
        np.testing.assert_array_equal(squared_errors(EXPERTS), expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{QUERY}.in_sum2": np.full((1, 256), np.nan)}, f"NaN, infinite or negative values for {QUERY}"),
        ({f"{QUERY}.in_sum": np.full((1, 256), np.inf)}, "NaN, infinite or negative"),
        ({f"{EXPERTS}.counts": -np.ones((3, 1))}, "NaN, infinite or negative"),
        ({f"{QUERY}.in_sum2": np.ones((1, 128))}, "another model"),
        ({f"{EXPERTS}.in_sum2": np.ones((4, 256)), f"{EXPERTS}.counts": np.ones((4, 1))}, "another model"),
        ({f"{QUERY}.in_cross": np.ones((256, 10))}, "another model"),
        ({"blk.1.attn_q.weight.in_sum2": ENERGY, "blk.1.attn_q.weight.counts": np.ones(1)}, "2 layers, not 1"),
        ({"output.weight.counts": np.ones(1)}, "not a whole importance matrix"),
        ({f"{QUERY}.counts": np.zeros(1), f"{EXPERTS}.counts": np.zeros(3)}, "no data for any weight"),
        ({f"{QUERY}.in_cross": np.full((256, 256), 1e9)}, "impossible sums"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_matrix_gives_one_line_and_no_file(command, imatrix, sums, tmp_path, changes, cause):
    result = command("--imatrix", imatrix(sums | changes))
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr
    assert {file.name for file in tmp_path.iterdir()} == {"imatrix", "source.gguf"}


def test_other_files_are_refused(float_gguf, weights, imatrix, old_imatrix, sums, tmp_path):
    newer = imatrix(sums, add_keys=lambda writer: writer.add_uint32("flashrt.in_cross.version", 2))
    for path, cause in {newer: "newer", float_gguf(weights): "not a whole", tmp_path / "typo": "not a file"}.items():
        with pytest.raises(UserError, match=cause):
            read_imatrix(path)
    for size in (old_imatrix.stat().st_size - 1, 30, 6, 2, 0):
        os.truncate(old_imatrix, size)
        with pytest.raises(UserError, match="not a whole importance matrix"):
            read_imatrix(old_imatrix)


def test_no_output_replaces_an_input_or_another_output(float_gguf, weights, imatrix, sums, tmp_path):
    matrix, text, out = imatrix(sums), tmp_path / "text", tmp_path / "out.gguf"
    source = float_gguf(weights)
    text.write_text("words")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for target, options in [
        (matrix, Options(imatrix=matrix)),
        (text, Options(text=text)),
        *((out, Options(text=text, save_imatrix=saved)) for saved in (text, source, out)),
    ]:
        with pytest.raises(UserError, match=r"part of the input|written twice"):
            quantize_model(source, target, options)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("options", ["--imatrix=a -fb", "--save-imatrix=a", "--chunks=3"])
def test_options_that_would_be_ignored_are_refused(command, options):
    result = command(*options.split())
    assert result.exit_code == 2
    assert "-f" in result.stderr


def test_memory_does_not_grow_with_the_matrix(float_gguf, imatrix, rng, tmp_path):
    names = [f"blk.{layer}.attn_q.weight" for layer in range(64)]
    entry = {"in_sum2": np.ones((1, 256)), "counts": np.ones((1, 1)), "in_cross": np.eye(256)}
    matrix = imatrix({f"{name}.{suffix}": values for name in names for suffix, values in entry.items()})
    source = float_gguf(dict.fromkeys(names, rng.standard_normal((4, 256))))
    tracemalloc.start()
    quantize_model(source, tmp_path / "out.gguf", Options(imatrix=matrix))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < matrix.stat().st_size / 4
    assert gguf.GGUFReader(tmp_path / "out.gguf").tensors[-2].tensor_type.name == "NVFP4"
