"""A pretrained encoder from Hugging Face that gives a vector for each word of a sentence.

Start at `checkpoint.py`. Only that module imports PyTorch and transformers, so import it only on use.
"""
