"""Whisper (Radford et al., 2022), from weights as Hugging Face's transformers names them."""
