"""The files of a pretrained model, from a folder or the Hugging Face Hub. Only data is taken: no code, no pickles."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub import utils as hub_utils

from sparkdl_criteria.core.files import local_path

CONFIG = "config.json"
_HUB = "hf://"
_WEIGHTS, _INDEX, _ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_config.json"
_VOCABULARIES = "tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model"
_TOKENIZER = *_VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"


class ModelFiles:
    """A folder, or hf://OWNER/NAME[@REVISION]. Files are fetched when asked for, so a wrong model costs no weights."""

    def __init__(self, owner: str, model: str | os.PathLike[str]) -> None:
        if not isinstance(model, str | os.PathLike):
            raise TypeError(
                f"{owner}: model is a {type(model).__name__}, expected {_HUB}OWNER/NAME or a folder; "
                "write a model and its tokenizer into one with save_pretrained"
            )
        self._owner, self._name, self._repository = owner, os.fspath(model), None
        if self._name.startswith(_HUB):
            self._repository, _, self._revision = self._name.removeprefix(_HUB).rstrip("/").partition("@")
            self._folder = self._fetch([CONFIG, _INDEX, _ADAPTER])
            self._revision = self._folder.name  # The commit, so that all files are of one version.
        else:
            self._folder = local_path(owner, model).absolute()
            if not self._folder.is_dir():
                raise FileNotFoundError(
                    f"{owner}: {model} is not a folder; for a model on the Hugging Face Hub, write {_HUB}OWNER/NAME"
                )

    @property
    def subject(self) -> str:
        """How an error about this model begins."""
        return f"{self._owner}: {self._name}"

    def config(self) -> dict[str, Any]:
        """The contents of config.json."""
        if (self._folder / _ADAPTER).is_file():
            raise ValueError(
                f"{self.subject} holds a PEFT adapter; merge it with merge_and_unload, and pass a new folder that "
                "save_pretrained has filled"
            )
        if not (self._folder / CONFIG).is_file():
            raise FileNotFoundError(f"{self.subject} has no {CONFIG}, expected a model from save_pretrained")
        return self._read_json(CONFIG)

    def tokenizer(self) -> list[Path]:
        """The tokenizer's files."""
        if self._repository:
            self._fetch(list(_TOKENIZER))
        if not any((self._folder / name).is_file() for name in _VOCABULARIES):
            raise FileNotFoundError(
                f"{self.subject} has no tokenizer.json; save the model's tokenizer beside it with save_pretrained"
            )
        return [path for name in _TOKENIZER if (path := self._folder / name).is_file()]

    def weights(self) -> list[Path]:
        """The safetensors file, or the index and its shards."""
        is_sharded = (self._folder / _INDEX).is_file() and not (self._folder / _WEIGHTS).is_file()
        names = [_INDEX, *self._shards()] if is_sharded else [_WEIGHTS]
        if self._repository:
            self._fetch(names, progress=True)
        for name in names:
            if not (self._folder / name).is_file():
                if self._repository and huggingface_hub.constants.HF_HUB_OFFLINE:
                    raise self._fetch_error(FileNotFoundError(name))
                raise FileNotFoundError(
                    f"{self.subject} has no {name}. Weights in a pickle such as pytorch_model.bin are never read; "
                    "if you trust them, load them with transformers and pass a folder that save_pretrained has filled"
                )
        return [self._folder / name for name in names]

    def _shards(self) -> list[str]:
        places = self._read_json(_INDEX).get("weight_map")
        names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        if not names or not all(name.endswith(".safetensors") and Path(name).name == name for name in names):
            raise ValueError(f"{self.subject} lists {names!r:.200} in {_INDEX}, expected safetensors files beside it")
        return names

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            contents = json.loads((self._folder / name).read_bytes())
        except ValueError:
            contents = None
        if not isinstance(contents, dict):
            raise ValueError(f"{self.subject} has a damaged {name}, expected a JSON object; copy or fetch it again")
        return contents

    def _fetch(self, names: list[str], progress: bool = False) -> Path:
        """The folder in Hugging Face's cache, with those of these files that the repository has."""
        assert self._repository is not None
        bars = None if progress and os.isatty(2) else _NoProgress
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self._repository, revision=self._revision or None, allow_patterns=names, tqdm_class=bars
                )
            )
        except hub_errors.HFValidationError:
            raise ValueError(
                f"{self.subject} is no model's name, expected {_HUB}OWNER/NAME or {_HUB}OWNER/NAME@REVISION"
            ) from None
        except Exception as error:  # The client passes on the errors of whichever HTTP library it uses.
            raise self._fetch_error(error) from None

    def _fetch_error(self, error: Exception) -> OSError:
        cause = error.__cause__ or error
        statuses = {getattr(getattr(one, "response", None), "status_code", None) for one in (error, cause)}
        if statuses & {401, 403, 404}:
            return FileNotFoundError(
                f"{self.subject} is not on the Hugging Face Hub, or not open to you; check the name, and for a gated "
                "or private model set HF_TOKEN"
            )
        return OSError(
            f"{self.subject} is not in this machine's cache and cannot be fetched ({first_line(cause)}); check the "
            "network and HF_HUB_OFFLINE, or download it elsewhere and pass its folder"
        )


class _NoProgress(hub_utils.tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def first_line(error: BaseException) -> str:
    """The start of another library's error, to quote in one of ours."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
