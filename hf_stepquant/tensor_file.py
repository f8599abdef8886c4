"""The safetensors files of this package: finding them, writing them atomically, and refusing bad ones."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from transformers.utils import cached_file

from .files import replace_file

# A subfolder, because some loaders take every *.safetensors beside the weights for a shard.
FOLDER = "stepquant"
MAX_NBYTES = 512 * 2**20
MAX_HEADER_NBYTES = 2**20

Parsed = TypeVar("Parsed")


def _header_nbytes(content: bytes) -> int:
    return int.from_bytes(content[:8], "little")


def checksum(metadata: Mapping[str, str], tensors: Iterable[tuple[str, Tensor]]) -> str:
    """A SHA-256 of all other metadata, and of the tensors, which must come in the order of their names."""
    digest = hashlib.sha256(json.dumps(sorted(item for item in metadata.items() if item[0] != "checksum")).encode())
    for name, tensor in tensors:
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


@dataclass(frozen=True)
class TensorFile:
    """One kind of file, and the newest version of its format."""

    kind: str
    version: int

    @property
    def name(self) -> str:
        return f"{FOLDER}/{self.kind}.safetensors"

    def find(self, source: str | os.PathLike[str], **hub_options: Any) -> Path:
        """The local path of the file that `source` names: the file itself, a folder, or a Hub repository."""
        if os.path.isfile(source):
            return Path(source)
        try:
            return Path(str(cached_file(source, self.name, **hub_options)))
        except (
            Exception
        ) as error:  # The Hub client lets its HTTP library's errors through, and versions differ in that.
            cause = "the folder has no such file" if os.path.isdir(source) else error
            raise FileNotFoundError(f"Could not get {self.name} from '{source}': {cause}") from error

    def write(self, folder: str | os.PathLike[str], tensors: dict[str, Tensor], metadata: dict[str, str]) -> Path:
        header = {"format": f"hf_stepquant.{self.kind}", "format_version": str(self.version), **metadata}
        header["checksum"] = checksum(header, ((name, tensors[name]) for name in sorted(tensors)))
        content = safetensors.torch.save(tensors, header)
        path = Path(folder, self.name)
        if _header_nbytes(content) > MAX_HEADER_NBYTES:
            raise ValueError(f"The {self.kind}'s metadata passes the limit of 1 MiB. Record less with it.")
        replace_file(path, content)
        return path

    def read(self, path: Path, parse: Callable[[Callable[[str], Tensor], dict[str, str]], Parsed]) -> Parsed:
        """Return `parse(get_tensor, metadata)`. Whatever is wrong with the file becomes a ValueError."""
        mend = f"Restore the file, or delete it and calibrate again to save a new {self.kind} file."
        foreign = f"{path} is not an hf_stepquant {self.kind} file"
        if path.stat().st_size > MAX_NBYTES:
            raise ValueError(f"{foreign}: it is larger than the limit of {MAX_NBYTES >> 20} MiB. {mend}")
        with path.open("rb") as start:
            if MAX_HEADER_NBYTES < _header_nbytes(start.read(8)) < path.stat().st_size:
                raise ValueError(f"{foreign}: its header is larger than the limit of 1 MiB. {mend}")
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != f"hf_stepquant.{self.kind}":
                    problem = f"{foreign}: its metadata does not name that format. {mend}"
                elif (version := int(metadata["format_version"])) > self.version:
                    problem = (
                        f"{path} has format version {version}, which is newer than the {self.version} that this "
                        "release reads. Upgrade hf_stepquant."
                    )
                elif version < 1:
                    raise ValueError(f"there is no format version {version}")
                else:
                    parsed = parse(lambda name: file.get_tensor(name).clone(), metadata)
                    tensors = ((name, file.get_tensor(name)) for name in sorted(file.keys()))
                    if (version > 1 or "checksum" in metadata) and metadata["checksum"] != checksum(metadata, tensors):
                        raise ValueError("its contents do not match its checksum")
                    return parsed
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated, damaged or not a safetensors file ({error}). {mend}") from error
        except KeyError as error:
            raise ValueError(f"{path} is damaged: its metadata lacks {error}. {mend}") from error
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {error}. {mend}") from error
        raise ValueError(problem)
