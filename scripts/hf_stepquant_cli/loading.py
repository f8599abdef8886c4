"""From the command line's words to a model, a device and data."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

from hf_stepquant.data.rows import DATASET_NAME
from hf_stepquant.seam import auto_class, state_shape


def check_source(name: str) -> None:
    if not os.path.exists(name) and (name.startswith(".") or not DATASET_NAME.fullmatch(name)):
        raise FileNotFoundError(f"'{name}' is neither a folder nor a Hub id. Check its path.")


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


class Source(NamedTuple):
    """A model, and how to load it."""

    name: str
    device: str | None
    dtype: str
    revision: str | None

    def config(self) -> Any:
        transformers.logging.set_verbosity_error()
        check_source(self.name)
        if os.path.isdir(self.name) and not Path(self.name, "config.json").is_file():
            raise FileNotFoundError(f"'{self.name}' has no config.json. Name the folder of a model.")
        config = AutoConfig.from_pretrained(self.name, revision=self.revision, trust_remote_code=False)
        state_shape(config)  # Refuses other models before their weights are fetched.
        return config

    def load(self) -> tuple[Any, Any]:
        """The model and its tokenizer."""
        device_map = "auto" if self.device == "auto" else parse_device(self.device)
        options: dict[str, Any] = {"revision": self.revision, "trust_remote_code": False}
        loader, tokenizer = auto_class(self.config()), AutoTokenizer.from_pretrained(self.name, **options)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # Where it finds none, transformers builds a blank.
            raise ValueError(f"'{self.name}' has no tokenizer. Save the model's tokenizer beside it.")
        return loader.from_pretrained(self.name, device_map=device_map, dtype=self.dtype, **options), tokenizer
