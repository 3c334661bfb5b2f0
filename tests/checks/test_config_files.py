"""llama.cpp's config.ini changes no check in silence."""

import pytest
from click.testing import CliRunner

from ggml_flashrt.checks.report import make_report
from ggml_flashrt.cli.main import cli
from ggml_flashrt.gates.golden import describe_setup
from ggml_flashrt.host import rig as rigs
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.server import request_json, running_server
from ggml_flashrt.models.inspect import check_model


@pytest.fixture
def config(tmp_path):
    path = tmp_path / ".config" / "llama.cpp" / "config.ini"
    path.parent.mkdir(parents=True)
    path.write_text("[*]\nalias = planted\n")
    return path


def served_name(rig, model):
    build = rig.builds.stock
    with running_server(build, ["-m", model, "-c", "256", "-t", "1"], rig.environment(build, {})) as server:
        return request_json(f"{server.url}/v1/models")["data"][0]["id"]


@pytest.mark.parametrize("variable", ["XDG_CONFIG_HOME", "HOME"])
def test_the_users_is_ignored_with_a_notice(host, tiny_model, config, monkeypatch, variable):
    monkeypatch.setenv("GGML_FLASHRT_BUILD", str(host.root))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv(variable, str(config.parents[2 if variable == "HOME" else 1]))
    assert served_name(Rig(host), tiny_model("llama")) != "planted"
    assert f"Ignoring {config}" in CliRunner().invoke(cli, ["qualify", "--catalog"]).stderr


def test_one_that_is_set_on_purpose_is_read_and_recorded(host, tiny_model, config):
    rig = Rig(host, {"XDG_CONFIG_HOME": str(config.parents[1])})
    assert served_name(rig, tiny_model("llama")) == "planted"
    assert rig.variables()["$XDG_CONFIG_HOME/llama.cpp/config.ini"].startswith("sha256:")


def test_the_systems_is_printed_and_recorded_and_voids_a_golden(host, tiny_model, config, monkeypatch):
    def setup():
        return describe_setup(Rig(host), check_model(tiny_model("llama")), [])["variables"]

    without = setup()
    monkeypatch.setattr(rigs, "SYSTEM_CONFIG_HOME", config.parents[1])
    assert f"{config}=sha256:" in CliRunner().invoke(cli, ["qualify", "--catalog"]).stdout
    assert str(config) in make_report("check", Rig(host))["variables"]
    first = setup()
    config.write_text("[*]\ncache-type-k = q8_0\n")
    assert len({without, first, setup()}) == 3
