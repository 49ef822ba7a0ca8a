"""Loading a pretrained model that is a causal language model, and refusing any other."""

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from sparkdl_criteria.interop.pretrained import loading
from sparkdl_criteria.interop.pretrained.files import ModelFiles

NOT_CAUSAL = "expected a causal language model, which predicts the next token, such as hf://distilbert/distilgpt2"


def read_config(files: ModelFiles) -> PreTrainedConfig:
    """The configuration, if it is that of a causal language model."""
    config, settings = loading.read_config(files), files.config()
    # transformers lists BERT as a causal model too, since it can be set up as one.
    is_decoder = settings.get("is_decoder") or settings.get("causal")
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or is_encoder:
        raise ValueError(f"{files.subject} is a {settings['model_type']} model, {NOT_CAUSAL}")
    return config


def read_model(files: ModelFiles, config: PreTrainedConfig) -> PreTrainedModel:
    """The model, frozen and in evaluation mode."""
    return loading.read_model(files, config, transformers.AutoModelForCausalLM).eval().requires_grad_(False)
