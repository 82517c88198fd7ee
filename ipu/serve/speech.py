"""OpenAI's /v1/audio/transcriptions and /v1/audio/translations."""

from __future__ import annotations

import io
import math
from typing import Any, Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ipu.jobs.transcription import Transcriber, Transcript
from ipu.serve.errors import Refused
from ipu.serve.openai_requests import Transcription
from ipu.serve.service import Service
from ipu.serve.web import json_response, read_form, while_connected
from ipu.serve.worker import Job, Worker

_OPENAIS_NAME = "whisper-1"  # which many programs send whatever the server has


class _Recording(Job):
    def __init__(self, content: bytes, **options: Any) -> None:
        super().__init__()
        self.content, self.options = content, options


class ServedTranscriber(Worker[_Recording]):
    usage = "/v1/audio/transcriptions"

    def __init__(self, service: Service, transcriber: Transcriber) -> None:
        self.transcriber = transcriber
        self.summary = f"The model transcribes {transcriber.batch} recording{'s' * (transcriber.batch > 1)} at a time."
        super().__init__(service)

    def turn(self) -> None:
        jobs = self.pending()
        jobs = [job for job in jobs if job.options == jobs[0].options][: self.transcriber.batch]
        self.started(jobs)
        self.isolating(jobs, self._transcribe)

    def _transcribe(self, jobs: Sequence[_Recording]) -> None:
        transcripts = self.transcriber.transcribe_all([io.BytesIO(job.content) for job in jobs], **jobs[0].options)
        for number, transcript in enumerate(transcripts):
            self.metrics.rows.inc()
            jobs[number].finish(transcript)

    def close(self) -> None:
        super().close()
        self.transcriber.close()


class Speech:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = [
            Route("/v1/audio/transcriptions", self.transcriptions, methods=["POST"]),
            Route("/v1/audio/translations", self.translations, methods=["POST"]),
        ]

    async def transcriptions(self, request: Request) -> Response:
        return await self._answer(request, translate=False)

    async def translations(self, request: Request) -> Response:
        return await self._answer(request, translate=True)

    async def _answer(self, request: Request, translate: bool) -> Response:
        model = self._service.model_as(ServedTranscriber)
        fields: dict[str, Any] = {}
        for name, value in await read_form(request):
            if fields.setdefault(name := name.rstrip("[]"), value) != value:
                raise Refused(f"{name!r} is not supported with several values.", param=name)
        if not isinstance(fields.get("file"), bytes):
            raise Refused("Upload the recording as the form's `file`. No path or URL is opened.", param="file")
        asked = Transcription.read(fields)
        if asked.model != _OPENAIS_NAME:
            self._service.check_name(asked.model)
        job = _Recording(asked.file, language=asked.language or None, translate=translate)
        transcript = await while_connected(request, model.submit(job))
        return _written(transcript, asked.response_format, "translate" if translate else "transcribe")


def _written(transcript: Transcript, form: str, task: str) -> Response:
    if form in ("srt", "vtt", "text"):
        text = {"srt": transcript.srt(), "vtt": transcript.vtt(), "text": f"{transcript.text}\n"}[form]
        return Response(text, media_type="text/plain")
    fields = {"text": transcript.text, "usage": {"type": "duration", "seconds": math.ceil(transcript.duration)}}
    if form == "json":
        return json_response(fields)
    segments = [
        {"id": number, "start": x.start, "end": x.end, "text": x.text, "tokens": x.token_ids, "temperature": 0.0}
        for number, x in enumerate(transcript.segments)
    ]
    language, duration = transcript.language or "", transcript.duration
    return json_response({"task": task, "language": language, "duration": duration, **fields, "segments": segments})
