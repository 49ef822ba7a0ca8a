"""Reading a pretrained model from the Hugging Face Hub or a folder, without running any code that came with it.

The modules here import PyTorch and transformers, so import them only on use.
"""
