"""Serves OpenVINO GenAI behind llama-server's `/completion`, so that race.py can run it.

Run it with the Python of an environment that has `openvino-genai`. Decoding is greedy.
"""

import argparse
import json
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

_LOOKUP_NGRAM_SIZE = 3


class FirstTokenStreamer(genai.StreamerBase):
    first_token_time = 0.0

    def write(self, _: object) -> object:
        self.first_token_time = self.first_token_time or time.perf_counter()
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


class Completer:
    def __init__(self, arguments: argparse.Namespace) -> None:
        options: dict[str, Any] = {"INFERENCE_NUM_THREADS": arguments.threads}
        if arguments.draft == "lookup":
            options["prompt_lookup"] = True
        elif arguments.draft:
            options["draft_model"] = genai.draft_model(arguments.draft, "CPU")
        if arguments.sdpa:
            options["ATTENTION_BACKEND"] = "SDPA"
        else:
            options["scheduler_config"] = genai.SchedulerConfig()
            options["scheduler_config"].enable_prefix_caching = False
        self._pipeline = genai.LLMPipeline(arguments.model, "CPU", **options)
        self._config = self._pipeline.get_generation_config()
        self._config.do_sample = False
        if arguments.draft:
            self._config.num_assistant_tokens = arguments.draft_tokens
        if arguments.draft == "lookup":
            self._config.max_ngram_size = _LOOKUP_NGRAM_SIZE

    def complete_prompt(self, prompt_ids: list[int], max_tokens: int) -> dict[str, Any]:
        self._config.max_new_tokens = max_tokens
        input_ids = np.array([prompt_ids], np.int64)
        attention_mask = np.ones_like(input_ids)
        inputs = genai.TokenizedInputs(openvino.Tensor(input_ids), openvino.Tensor(attention_mask))
        streamer = FirstTokenStreamer()
        (token_ids,) = self._pipeline.generate(inputs, self._config, streamer).tokens
        milliseconds = 1e3 * (time.perf_counter() - streamer.first_token_time)
        return {
            "content": self._pipeline.get_tokenizer().decode(token_ids),
            "timings": {"predicted_n": len(token_ids), "predicted_ms": milliseconds},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a directory from `optimum-cli export openvino`")
    parser.add_argument("--draft", help="another such directory, or 'lookup'")
    parser.add_argument("--draft-tokens", type=int, default=3)
    parser.add_argument("--sdpa", action="store_true", help="in place of paged attention")
    parser.add_argument("-t", "--threads", type=int, required=True)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    completer = Completer(arguments)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            response = completer.complete_prompt(request["prompt"], request["n_predict"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(response).encode())

    HTTPServer((arguments.host, arguments.port), Handler).serve_forever()


if __name__ == "__main__":
    main()
