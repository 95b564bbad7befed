"""A server on a thread, whose model follows a script that depends on the rendered prompt."""

import socket
import threading
from contextlib import contextmanager

import model_factories
import pytest

from forerun.server.access import AccessPolicy
from forerun.server.app import create_app
from forerun.server.draining import DrainingServer

TEMPLATE = """\
{%- if tools %}[tools]{{ tools | tojson }}{% endif %}
{%- for message in messages %}[{{ message.role }}]
  {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
  {{- message.content or '' }}
  {%- for call in message.tool_calls or [] %}<tool_call>
    {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson -}}
  </tool_call>{% endfor %}
  {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]
  {%- if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""
CALLS = "".join(
    f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}</tool_call>'
    for city in ("Oslo", "Rome")
)
CALL_TURN = f"<think>Look up.</think>Checking.{CALLS}"
# The reply to the first key that the prompt contains. The first needs the whole earlier turn.
SCRIPT = {
    f"{CALL_TURN}</s>[tool]rain</s>[tool]sun</s>": "Rain, then sun.",
    "[tools]": CALL_TURN,
    "[user]Endless": "tick " * 2000,
    "[user]Markup": "<img src=x onerror=alert(1)>\n```js\nlet é;\n```\n<b>Done</b>",
    "[user]": "<think>Count.</think>One, two. One, two. One, two.",
}


class ScriptProcessor:
    """A logits processor that makes the byte-level model spell the reply in `SCRIPT`."""

    def __call__(self, token_ids, scores):
        pieces = (bytes([token]) if token < 256 else b"</s>" for token in token_ids[0].tolist())
        prompt, _, reply = b"".join(pieces).rpartition(b"[assistant]")
        script = next(text for key, text in SCRIPT.items() if key.encode() in prompt).encode()
        if reply and not script.startswith(reply):  # The prompt closed or skipped the reasoning.
            reply = reply.rpartition(b"</think>")[2]
            script = script.rpartition(b"</think>")[2]
        scores = scores.clone()
        scores[0, script[len(reply)] if len(reply) < len(script) else model_factories.EOS] += 1000
        return scores


@contextmanager
def run_server_thread(app):
    with socket.create_server(("127.0.0.1", 0)) as listen_socket:
        server = DrainingServer(app)
        thread = threading.Thread(target=server.run, args=([listen_socket],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listen_socket.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="session")
def serve_app():
    return run_server_thread


@pytest.fixture(scope="module")
def scripted_llm(tmp_path_factory):
    model = model_factories.create_random_model(max_position_embeddings=8192).bfloat16()
    tokenizer = model_factories.create_byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    directory = model_factories.save_model(
        model, tmp_path_factory.mktemp("scripted"), tokenizer, eos_token_id=model_factories.EOS
    )
    return model_factories.load_llm(directory, "lookup")


@pytest.fixture(scope="module")
def base_url(scripted_llm):
    """The server's API key is "key", and its model is "toy"."""
    defaults = {"logits_processors": [ScriptProcessor()]}
    app = create_app(scripted_llm, "toy", AccessPolicy(["key"]), defaults=defaults)
    with run_server_thread(app) as url:
        yield url
