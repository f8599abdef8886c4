"""From the command line's words to a model, a device and data."""

import contextlib
import json
import math
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.utils import cached_file

from hf_stepquant.data.rows import DATASET_NAME
from hf_stepquant.data.tokenizer import load_tokenizer
from hf_stepquant.inspection.quantisation import declared
from hf_stepquant.inspection.sizing import MetaModel, auto_class
from hf_stepquant.layers.attention import attention_options
from hf_stepquant.model.configs import is_kimi_k3, read_config
from hf_stepquant.model.families import state_shape
from hf_stepquant.plan.files import is_mistyped_path, not_found

_MODELOPT = "hf_quant_config.json"  # ModelOpt declares its quantisation beside the config.


@contextlib.contextmanager
def finding(name: str, wanted: str) -> Iterator[None]:
    """Report a mistyped path as that. transformers would report it as a fault of the network."""
    if is_mistyped_path(name):
        raise FileNotFoundError(f"'{name}' is neither a folder nor a Hub id. Check its path.")
    try:
        yield
    except OSError as error:
        if os.path.exists(name):
            raise
        raise FileNotFoundError(not_found(name, wanted, error)) from error


def parse_attention(config: Any, given: str | None, bits: int | None) -> dict[str, Any] | None:
    """`given` is a backend's name, or JSON with its options. Unless those give a group size, it is one that fits."""
    if given is None and bits is None:
        return None
    try:
        options = json.loads(given) if given and given.lstrip().startswith("{") else {"backend": given or "hqq"}
    except ValueError as error:
        raise ValueError(f"--attention must be a backend's name or JSON ({error}).") from error
    if bits is not None and options.get("nbits", bits) != bits:
        raise ValueError("--attention and --attention-bits give different bits. Leave out one.")
    filled = attention_options(options if bits is None else {**options, "nbits": bits})
    if "q_group_size" in filled and "q_group_size" not in options:
        (model := MetaModel(config, torch.bfloat16)).check_attention_is_quantisable()
        filled["q_group_size"] = math.gcd(filled["q_group_size"], *model.attention_widths())
    return filled


def parse_device(name: str | None) -> torch.device:
    if name is None:  # Under `accelerate launch`, each process takes its own GPU.
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"There is no device '{name}'. Use one such as cpu, cuda or cuda:1.") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"There is no CUDA device '{name}' here. Use --device cpu.")
    return device


def data_source(name: str | None) -> str | Path | None:
    """In Python, a string that names nothing is taken as the text itself. Here it is a mistyped path."""
    if name is None or (DATASET_NAME.fullmatch(name) and not name.startswith(".")):
        return name
    if not os.path.exists(name):
        raise FileNotFoundError(f"There is no data file '{name}'. Check its path.")
    return Path(name)


def beyond_transformers(config: Any) -> str | None:
    """What of a checkpoint transformers lacks. It would load each of these as another model, with wrong answers."""
    if is_kimi_k3(vars(config.get_text_config(decoder=True))):
        return "Kimi K3"
    settings = declared(config)
    is_modelopt = "quant_algo" in settings or str(settings.get("quant_method")).startswith("modelopt")
    return "ModelOpt's quantised weights" if is_modelopt else None


class Source(NamedTuple):
    """A model, and how to load it."""

    name: str
    device: str | None
    dtype: str
    revision: str | None
    tokenizer: str | None = None
    trust_tokenizer_code: bool = False

    def config(self) -> Any:
        transformers.logging.set_verbosity_error()
        if os.path.isdir(self.name) and not Path(self.name, "config.json").is_file():
            raise FileNotFoundError(f"'{self.name}' has no config.json. Name the folder of a model.")
        if os.path.isfile(self.name) and not self.name.endswith(".json"):
            raise ValueError(f"'{self.name}' is a file. Name the folder of a model, or its Hub id.")
        if self.revision is not None and os.path.exists(self.name):
            raise ValueError(f"--revision has no effect on '{self.name}', which is not on the Hub. Leave it out.")
        with finding(self.name, "model"):
            config = read_config(self.name, self.revision)
        state_shape(config)  # Refuses other models before their weights are fetched.
        home = Path(self.name).parent if os.path.isfile(self.name) else self.name
        beside = cached_file(home, _MODELOPT, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        if beside is not None:
            try:
                config.quantization_config = {
                    **json.loads(Path(beside).read_bytes())["quantization"],
                    **declared(config),
                }
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"The {_MODELOPT} of '{self.name}' is damaged: {error!r}.") from error
        return config

    def load_tokenizer(self) -> Any:
        name = self.tokenizer or self.name
        mend = "Name another with --tokenizer, or let a tokenizer's own code run with --trust-tokenizer-code."
        with finding(name, "tokenizer"):
            return load_tokenizer(name, mend, None if self.tokenizer else self.revision, self.trust_tokenizer_code)

    def load(self) -> tuple[Any, Any]:
        """The model and its tokenizer. The tokenizer is the quicker to fail."""
        self.config()
        tokenizer = self.load_tokenizer()
        return self.load_model(), tokenizer

    def load_model(self) -> Any:
        device_map, config = "auto" if self.device == "auto" else parse_device(self.device), self.config()
        command = f"hf-stepquant calibrate {shlex.quote(self.name)} --in-vllm --output plan"
        mend = f"To make a plan in vLLM, run `{command}`, with vLLM's own options after it."
        if what := beyond_transformers(config):
            raise ValueError(f"transformers cannot load {what}. {mend}")
        options: dict[str, Any] = {"revision": self.revision, "trust_remote_code": False, "dtype": self.dtype}
        try:
            return auto_class(config).from_pretrained(self.name, device_map=device_map, **options)
        except (ImportError, MemoryError, RuntimeError, ValueError) as error:  # such as for its size or quantisation
            raise ValueError(f"transformers cannot load this model. {mend} The cause: {error}") from error
