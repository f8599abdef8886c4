"""Loading a model's tokenizer, and refusing the stand-ins that transformers builds when it cannot."""

from typing import Any

from transformers import AutoTokenizer
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import has_file


class NeedsItsCode(ValueError):
    """The tokenizer is defined by code in its repository."""


def load_tokenizer(name: str, mend: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """`mend` ends an error message, and tells the user how to supply a tokenizer."""
    code = get_tokenizer_config(name, revision=revision).get("auto_map", {})
    has_code = "AutoTokenizer" in code if isinstance(code, dict) else bool(code)
    if has_code and not trust_remote_code and not has_file(name, "tokenizer.json", revision=revision):
        raise NeedsItsCode(
            f"The tokenizer of '{name}' is code from its repository, as Kimi's is, and would split text wrongly "
            f"without it. That code may need tiktoken. {mend}"
        )
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers builds an empty tokenizer if it finds no files.
        raise ValueError(f"'{name}' has no tokenizer. {mend}")
    return tokenizer


def saved_tokenizer(model: Any) -> Any:
    missing = "Text needs a tokenizer, and none was found with the model. Pass tokenizer=..., or token ids as data."
    if not model.name_or_path:
        raise ValueError(missing)
    try:
        return load_tokenizer(
            model.name_or_path, "Pass tokenizer=AutoTokenizer.from_pretrained(..., trust_remote_code=True)."
        )
    except NeedsItsCode:
        raise
    except (OSError, ValueError) as error:
        raise ValueError(missing) from error
