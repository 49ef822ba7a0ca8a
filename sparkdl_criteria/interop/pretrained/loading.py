"""Building a model and its tokenizer with transformers' own classes, whatever the files ask for."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from sparkdl_criteria.interop.pretrained.files import CONFIG, ModelFiles, first_line

# Endings of the keys that name code to run or other files to read. An implementation may be a kernel on the Hub.
_UNSAFE_KEYS = (
    "auto_map", "custom_pipelines", "configuration_files", "transformers_weights", "_implementation",
    "_implementation_internal",
)  # fmt: skip
_ONLY_LOGITS = {"output_attentions": False, "output_hidden_states": False, "return_dict": True}
_HUB_KERNELS = "USE_HUB_KERNELS"


def read_config(files: ModelFiles) -> PreTrainedConfig:
    """The configuration, if transformers has the code for it."""
    settings = files.config()
    kind = str(settings.get("model_type"))
    if kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{files.subject} has the model_type {kind:.60}, which transformers {transformers.__version__} does not "
            "know, and a model's own code is never run; upgrade transformers or choose another model"
        )
    if settings.get("quantization_config"):
        raise ValueError(f"{files.subject} is quantized; pass the model that it was made from")
    with _folder_of([], settings) as folder, _loading(files, CONFIG):
        return transformers.CONFIG_MAPPING[kind].from_pretrained(folder)


def read_tokenizer(files: ModelFiles) -> PreTrainedTokenizerBase:
    """The tokenizer, which is backed by the tokenizers library."""
    with _folder_of(files.tokenizer(), files.config()) as folder, _loading(files, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(
            f"{files.subject} has a {type(tokenizer).__name__}, expected a tokenizer that tokenizer.json describes; "
            "choose another model"
        )
    return tokenizer


def read_model(
    files: ModelFiles, config: PreTrainedConfig, auto_class: Any, unused: tuple[str, ...] = (), **options: object
) -> PreTrainedModel:
    """The model in float32. The files may lack the weights whose names start with one of `unused`."""
    with _folder_of(files.weights(), files.config()) as folder, _loading(files, "weights"):
        model, report = auto_class.from_pretrained(
            folder, config=config, dtype=torch.float32, use_safetensors=True, trust_remote_code=False,
            use_kernels=False, local_files_only=True, output_loading_info=True, ignore_mismatched_sizes=True, **options,
        )  # fmt: skip
    # transformers would fill these with random numbers.
    missing = [name for name in report["missing_keys"] if not name.startswith(unused)]
    if unfilled := sorted([*missing, *(entry[0] for entry in report["mismatched_keys"])]):
        raise ValueError(
            f"{files.subject} has no weights of the right shape for {', '.join(unfilled):.200}, expected those of a "
            f"whole {type(model).__name__} that fit its {CONFIG}"
        )
    return model


def _without_unsafe_keys(settings: Any) -> Any:
    if isinstance(settings, dict):
        return {key: _without_unsafe_keys(value) for key, value in settings.items() if not key.endswith(_UNSAFE_KEYS)}
    return list(map(_without_unsafe_keys, settings)) if isinstance(settings, list) else settings


@contextlib.contextmanager
def _folder_of(paths: list[Path], settings: dict[str, Any]) -> Iterator[str]:
    """A folder with links to just these files and a config that names no others, so that nothing else is loaded."""
    try:
        temporary = tempfile.TemporaryDirectory()
    except OSError as error:
        raise OSError(f"loading a model needs a temporary folder ({error.strerror}); set TMPDIR") from None
    with temporary as folder:
        for path in paths:
            Path(folder, path.name).symlink_to(path)
        Path(folder, CONFIG).write_text(json.dumps(_without_unsafe_keys(settings) | _ONLY_LOGITS))
        yield folder


@contextlib.contextmanager
def _loading(files: ModelFiles, part: str) -> Iterator[None]:
    """Keep transformers quiet and away from the Hub's kernels, and make one line of its errors."""
    kernels = os.environ.get(_HUB_KERNELS)
    os.environ[_HUB_KERNELS] = "0"  # Some models fetch a kernel as they are built, whatever `use_kernels` says.
    try:
        with quietly():
            yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{files.subject}: transformers cannot read its {part} ({first_line(error)})") from error
    finally:
        if kernels is None:
            del os.environ[_HUB_KERNELS]
        else:
            os.environ[_HUB_KERNELS] = kernels


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """In the block, transformers prints no warnings and no progress bars."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
