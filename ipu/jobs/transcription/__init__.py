"""Turning speech into text with Whisper."""

from ipu.jobs.transcription.program import is_speech_model
from ipu.jobs.transcription.transcriber import DEFAULT_MODEL, Transcriber
from ipu.jobs.transcription.transcript import Segment, Transcript

__all__ = ["DEFAULT_MODEL", "Segment", "Transcriber", "Transcript", "is_speech_model"]
