"""Talking to an OpenAI-compatible server, such as vLLM's or llama.cpp's. Importing this loads no model."""

import math
import os
import posixpath
import re
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
import requests
from requests.adapters import HTTPAdapter, Retry

from ovd_manifests.errors import UserError
from ovd_manifests.privacy import without_secrets

KEY_VARIABLE = "OVD_CAPTIONER_KEY"  # not OpenAI's own, whose key must not reach just any server
TIMEOUTS = (10, 600)  # seconds to connect, and to answer
# A busy or restarting server is given about two minutes.
RETRIES = Retry(
    total=7,
    read=2,
    backoff_factor=1,
    status_forcelist=(408, 429, 502, 503, 504),
    allowed_methods=None,
    raise_on_status=False,
    respect_retry_after_header=False,
)
TOKENS_LISTED = 20  # the most that vLLM gives unless it is told otherwise
COUNTING = "One, two, three, four,"


class Sample(NamedTuple):
    continuation: str
    has_stopped: bool  # by itself, and not at the token cap


class _Token(msgspec.Struct):
    token: str
    logprob: float | None  # JSON has no minus infinity


class _Position(msgspec.Struct):
    top_logprobs: list[_Token] = []


class _Logprobs(msgspec.Struct):
    content: list[_Position] | None = None


class _Message(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class Server:
    """`location` is `http://HOST/v1`, with `#MODEL` after it if the server has several."""

    def __init__(self, location: str, connections: int = 1) -> None:
        address, _, wanted = location.partition("#")
        self.address = address.rstrip("/")
        if "@" in address or "?" in address:
            raise UserError(
                f"captioner '{without_secrets(address)}' may hold no password or query: "
                f"put its key in {KEY_VARIABLE}"
            )
        self.key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch("[ -~]*", self.key):
            raise UserError(f"{KEY_VARIABLE} must be one line of ASCII")
        self.session = requests.Session()
        self.model = self._choose_model(wanted)  # with no retries, so that a wrong address fails at once
        adapter = HTTPAdapter(pool_maxsize=connections, max_retries=RETRIES)
        self.session.mount(f"{urlsplit(address).scheme}://", adapter)

    @property
    def model_name(self) -> str:
        """As outputs record it: without its folders, if the server names it by a path."""
        return posixpath.basename(self.model.rstrip("/")) if self.model.startswith("/") else self.model

    def check_continues(self) -> None:
        """Any model that is made to count goes on counting. One that begins its own answer does not."""
        text = self.sample(None, "Say something.", COUNTING, n=1, max_tokens=3, temperature=0)[0].continuation
        if not text.lower().startswith(" five"):
            raise self._error(
                f"ignores how its answer is begun: after '{COUNTING}' it wrote {text[:40]!r}. "
                "It must honour continue_final_message, as vLLM and llama.cpp do"
            )

    def sample(self, image: str | None, prompt: str, opening: str, *, n: int, **options: Any) -> list[Sample]:
        """`n` answers that begin with `opening`, without it. `image` is a data URL."""
        opening = _as_text(opening).strip()
        choices = self._complete(image, prompt, opening, n=n, **options)
        if len(choices) != n:
            raise self._error(f"gave {len(choices)} samples for {n}: use --set server_samples=1")
        # llama.cpp repeats the opening, and vLLM does not.
        return [
            Sample((each.message.content or "").removeprefix(opening), each.finish_reason == "stop")
            for each in choices
        ]

    def next_tokens(self, image: str, prompt: str, opening: str) -> list[tuple[str, float]]:
        """The likeliest tokens after `opening`, with their probabilities."""
        options = {"max_tokens": 1, "temperature": 1, "top_k": 1, "top_logprobs": TOKENS_LISTED}
        choice = self._complete(image, prompt, _as_text(opening).strip(), logprobs=True, **options)[0]
        positions = choice.logprobs.content if choice.logprobs else None
        if not positions and choice.finish_reason == "stop":  # its answer was over
            return []
        if not positions or not positions[0].top_logprobs:
            raise self._error("gives no top_logprobs, which descriptions need: use --set questions=[]")
        tokens = positions[0].top_logprobs
        return [(each.token, math.exp(each.logprob)) for each in tokens if each.logprob is not None]

    def _complete(self, image: str | None, prompt: str, opening: str, **options: Any) -> list[_Choice]:
        pictures = [{"type": "image_url", "image_url": {"url": image}}] if image else []
        content = [*pictures, {"type": "text", "text": _as_text(prompt)}]
        messages: list[dict[str, Any]] = [{"role": "user", "content": content}]
        if opening:
            messages.append({"role": "assistant", "content": opening})
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        body = {"model": self.model, "messages": messages, **options}
        choices = self._request("chat/completions", _Completion, body).choices
        if not choices:
            raise self._error("gave an empty answer")
        return choices

    def _choose_model(self, wanted: str) -> str:
        models = [each.id for each in self._request("models", _Models).data]
        if wanted in models or (not wanted and len(models) == 1):
            return wanted or models[0]
        raise self._error(f"serves {', '.join(models[:20]) or 'no model'}: choose with {self.address}#MODEL")

    def _request(self, path: str, kind: type[Any], body: dict[str, Any] | None = None) -> Any:
        try:
            response = self.session.request(
                "POST" if body else "GET",
                f"{self.address}/{path}",
                json=body,
                auth=self._sign,
                timeout=TIMEOUTS,
                allow_redirects=False,
            )
        except requests.RequestException as error:
            raise self._error(f"does not answer ({type(error).__name__}): start it, and rerun") from None
        if response.status_code in (401, 403):
            raise self._error(f"refuses this client: put its key in {KEY_VARIABLE}, on every node")
        if response.status_code != 200:
            said = response.text.replace(self.key, "KEY") if self.key else response.text
            raise self._error(f"answered /{path} with status {response.status_code}: {said[:300]}")
        try:
            return msgspec.json.decode(response.content, type=kind)
        except msgspec.DecodeError as error:
            raise self._error(f"does not answer /{path} as OpenAI's interface does: {error}") from None

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """Given even without a key, since requests would then send what it finds in ~/.netrc."""
        if self.key:
            request.headers["Authorization"] = f"Bearer {self.key}"
        return request

    def _error(self, problem: str) -> UserError:
        return UserError(f"the captioner at {self.address} {problem}")


def _as_text(text: str) -> str:
    """Break up what the server's tokenizer might read as a control token, such as <image> or [INST]."""
    return re.sub(r"([<\[])(?=\S)", r"\1 ", text)
