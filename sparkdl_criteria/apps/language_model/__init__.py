"""A word-level language model. `LanguageModel` loads and applies what the training job saved."""

from sparkdl_criteria.apps.language_model.model import LanguageModel, LineScore

__all__ = ["LanguageModel", "LineScore"]
