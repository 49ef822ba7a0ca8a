"""Scoring texts with a causal language model from Hugging Face. Start at `scorer.py`.

The modules here import PyTorch and transformers, so import them only on use.
"""
