"""Models over HTTP: the Open Inference Protocol, and OpenAI's for language and speech. It needs the `serve` extra."""
