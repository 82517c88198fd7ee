"""OpenAI's requests. A parameter is honoured, or has the value that asks for nothing, or is refused."""

import json
from typing import Any, ClassVar, Dict, List, Literal, Mapping, Optional, Sequence, Type, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from ipu.serve.errors import Refused, naming_fields

T = TypeVar("T", bound="_Fields")


class _Fields(BaseModel):
    """`IDLE` has the parameters that are not implemented, each with the values that change nothing."""

    model_config = ConfigDict(strict=True, extra="forbid")
    IDLE: ClassVar[Mapping[str, Sequence[Any]]] = {}

    @classmethod
    def read(cls: Type[T], given: Any, where: str = "") -> T:
        """A null is the same as nothing."""
        if isinstance(given, dict):
            given = {name: value for name, value in given.items() if value is not None}
            for name in cls.IDLE.keys() & given.keys():
                value, idle = given.pop(name), cls.IDLE[name]
                if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in idle):
                    problem = f"{where + name!r} is not supported. Leave it out, or give {json.dumps(idle[0])}."
                    raise Refused(problem, param=where + name, code="unsupported_parameter")
        with naming_fields(where):
            return cls.model_validate(given)


class _StreamOptions(_Fields):
    include_usage: Optional[bool] = None
    include_obfuscation: Optional[Literal[False]] = None


class Sampling(_Fields):
    """`top_k` is vLLM's and llama.cpp's addition. `user` labels a request, and changes no answer."""

    IDLE = {"n": [1], "frequency_penalty": [0], "presence_penalty": [0], "logit_bias": [{}], "logprobs": [False]}

    model: str
    max_tokens: Optional[int] = Field(None, ge=0)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=0)
    stop: Any = None
    seed: Optional[int] = Field(None, ge=-(2**63), lt=2**64)
    stream: bool = False
    stream_options: Optional[_StreamOptions] = None
    user: Optional[str] = None

    def options(self) -> Dict[str, Any]:
        """For `Generator.request`."""
        if self.stream_options and not self.stream:
            raise Refused("'stream_options' needs 'stream' to be true.", param="stream_options")
        return {"max_new_tokens": self.max_tokens, **self.model_dump(include=_DRAWING)}

    def prompts(self) -> List[Any]:
        raise NotImplementedError


_DRAWING = {"temperature", "top_p", "top_k", "stop", "seed"}


class Completion(Sampling):
    IDLE = {**Sampling.IDLE, "best_of": [1], "echo": [False], "suffix": [""]}

    prompt: Any
    max_tokens: Optional[int] = Field(16, ge=0)

    def prompts(self) -> List[Any]:
        """A string, token ids, or a list of either."""
        several = isinstance(self.prompt, list) and not any(type(item) is int for item in self.prompt)
        prompts = self.prompt if several else [self.prompt]
        if not prompts or not all(map(_is_prompt, prompts)):
            raise Refused("'prompt' must be a string, a list of token ids, or a list of either.", param="prompt")
        return prompts


def _is_prompt(prompt: Any) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(item) is int for item in prompt))


class _Text(_Fields):
    type: Literal["text"]
    text: str


class _Message(_Fields):
    IDLE = {"tool_calls": [[]], "annotations": [[]]}  # a client may send an answer back as it came

    role: Literal["system", "developer", "user", "assistant"]
    content: Any

    def plain(self, where: str) -> Dict[str, str]:
        text = self.content
        if isinstance(text, list):
            text = "".join(_Text.read(part, f"{where}content.{index}.").text for index, part in enumerate(text))
        if not isinstance(text, str):
            raise Refused(f"{where}content must be a string, or a list of parts of text.", param=f"{where}content")
        return {"role": self.role.replace("developer", "system"), "content": text}


class Chat(Sampling):
    IDLE = {
        **Sampling.IDLE,
        "top_logprobs": [0],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "tools": [[]],
        "tool_choice": ["none"],
        "store": [False],
    }

    messages: List[Any] = Field(min_length=1)
    max_completion_tokens: Optional[int] = Field(None, ge=0)

    def options(self) -> Dict[str, Any]:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise Refused("'max_tokens' and 'max_completion_tokens' differ. Give only one.", param="max_tokens")
        return {**super().options(), "max_new_tokens": limits.pop() if limits else None}

    def prompts(self) -> List[Any]:
        places = (f"messages.{index}." for index in range(len(self.messages)))
        return [[_Message.read(message, where).plain(where) for message, where in zip(self.messages, places)]]


class Transcription(_Fields):
    """The fields of a form, which are all text but for a file."""

    IDLE = {
        "temperature": ["0", "0.0"],
        "prompt": [""],
        "stream": ["false", "False"],
        "timestamp_granularities": ["segment"],
    }

    model: str
    file: bytes
    language: Optional[str] = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
