"""What llama-server will make of its config.ini, its variables and its flags, for the options that `serve` reads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ggml_flashrt.serving.config import config_files, read_config

TRUE = ("on", "enabled", "true", "1")
FALSE = ("off", "disabled", "false", "0")
# With one of these the server prints something and ends.
INQUIRIES = ("-h", "--usage", "--version", "--list-devices", "-cl", "--cache-list", "--completion-bash")
# Each of these sets a model on the hub, and most a port and a ubatch too.
RECIPES = re.compile(r"--(embd|fim|gpt-oss|vision)-.+-(default|spec)")
RECIPE = "recipe"  # the setting that holds such a flag
DOWNLOADS = ("--hf-repo", "--model-url", "--docker-repo", RECIPE)  # beside these, -m only names the file to write

Settings = Mapping[str, str]  # by an option's last flag; a switch is "1" or "0"


@dataclass(frozen=True)
class Option:
    flags: str
    variable: str = ""  # after LLAMA_ARG_
    switch: bool = False  # it takes no value
    adds_up: bool = False  # a later value joins the earlier ones
    negations: str = ""  # the flags that turn a switch off

    @property
    def name(self) -> str:
        return self.flags.split()[-1]


OPTIONS = (
    Option("-m --model", "MODEL"),
    Option("-mu --model-url", "MODEL_URL"),
    Option("-dr --docker-repo", "DOCKER_REPO"),
    Option("-hf -hfr --hf-repo", "HF_REPO"),
    Option("-hff --hf-file", "HF_FILE"),
    Option("--host", "HOST"),
    Option("--port", "PORT"),
    Option("--reuse-port", "REUSE_PORT", switch=True),
    Option("-b --batch-size", "BATCH"),
    Option("-ub --ubatch-size", "UBATCH"),
    Option("-ctk --cache-type-k", "CACHE_TYPE_K"),
    Option("-ctv --cache-type-v", "CACHE_TYPE_V"),
    Option("-fa --flash-attn", "FLASH_ATTN"),
    Option("--lora", adds_up=True),
    Option("--lora-scaled", adds_up=True),
    Option("--lora-init-without-apply", switch=True),
    Option("--control-vector", adds_up=True),
    Option("--control-vector-scaled", adds_up=True),
    Option("--spec-type", "SPEC_TYPE", adds_up=True),
    Option("--spec-default", switch=True),
    Option("-md --model-draft --spec-draft-model", "SPEC_DRAFT_MODEL"),
    Option("-ngl --gpu-layers --n-gpu-layers", "N_GPU_LAYERS"),
    Option("-dev --device", "DEVICE"),
    Option("-ot --override-tensor", "OVERRIDE_TENSOR", adds_up=True),
    Option("-cmoe --cpu-moe", "CPU_MOE", switch=True),
    Option("-ncmoe --n-cpu-moe", "N_CPU_MOE"),
    Option("-ncffn --n-cpu-ffn", "N_CPU_FFN"),
    Option("-kvo --kv-offload", "KV_OFFLOAD", switch=True, negations="-nkvo --no-kv-offload"),
    Option("-np --parallel", "N_PARALLEL"),
    Option("-kvu --kv-unified", "KV_UNIFIED", switch=True, negations="-no-kvu --no-kv-unified"),
    Option("--swa-full", "SWA_FULL", switch=True),
)
BY_FLAG = {flag: option for option in OPTIONS for flag in f"{option.flags} {option.negations}".split()}
BY_VARIABLE = {f"LLAMA_ARG_{option.variable}": option for option in OPTIONS if option.variable}
BY_KEY = {flag.lstrip("-"): option for flag, option in BY_FLAG.items()} | BY_VARIABLE

Entries = Iterator[tuple[Option, str]]


def is_inquiry(flags: Sequence[str]) -> bool:
    return any(_respelt(word) in INQUIRIES for word in flags)


def is_download(settings: Settings) -> bool:
    return any(map(settings.get, DOWNLOADS))


def read_settings(flags: Sequence[str], environment: Mapping[str, str]) -> Settings:
    """Flags override variables, and those the files. What is wrong with a value is the server's to report."""
    settings: dict[str, str] = {}
    for option, value in (*_from_files(environment), *_from_variables(environment), *_from_flags(flags)):
        earlier = [settings[option.name]] if option.adds_up and option.name in settings else []
        settings[option.name] = ",".join([*earlier, value])
    return settings


def as_flags(settings: Settings, *names: str) -> list[str]:
    """A command line that gives those of `names` that are set."""
    flags = []
    for name in filter(settings.__contains__, names):
        option = BY_FLAG[name]
        if not option.switch:
            flags += [name, settings[name]]
        else:
            flags.append(name if settings[name] == "1" else option.negations.split()[-1])
    return flags


def _from_files(environment: Mapping[str, str]) -> Entries:
    for path in config_files(environment):
        for key, value in read_config(path):
            if not (option := BY_KEY.get(key)):
                continue
            if option.negations:
                negated = key in (flag.lstrip("-") for flag in option.negations.split())
                yield option, str(int((value in TRUE) != negated))
            else:
                yield option, "1" if option.switch else value  # the host ignores the value of such a switch


def _from_variables(environment: Mapping[str, str]) -> Entries:
    for name, option in BY_VARIABLE.items():
        value = environment.get(name)
        if option.negations and (f"LLAMA_ARG_NO_{option.variable}" in environment or value in FALSE):
            yield option, "0"
        elif option.switch and value in TRUE:
            yield option, "1"
        elif not option.switch and value is not None:
            yield option, value


def _from_flags(flags: Sequence[str]) -> Entries:
    words = iter(flags)
    for flag in map(_respelt, words):
        if RECIPES.fullmatch(flag):
            yield Option(RECIPE), flag
        elif (option := BY_FLAG.get(flag)) and option.switch:
            yield option, str(int(flag not in option.negations.split()))
        elif option and (value := next(words, None)) is not None:
            yield option, value


def _respelt(word: str) -> str:
    return word.replace("_", "-") if word.startswith("--") else word
