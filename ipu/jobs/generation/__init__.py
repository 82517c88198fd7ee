"""Generating text with a language model."""

from ipu.jobs.generation.generator import Generator, Piece
from ipu.jobs.generation.program import compile_generator, is_language_model
from ipu.jobs.generation.requests import Request, Result

__all__ = ["Generator", "Piece", "Request", "Result", "compile_generator", "is_language_model"]
