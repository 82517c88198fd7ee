"""Transformers that generate: one decoder for every family of language model, and the parts that Whisper shares."""
