"""Stream a completion with Forerun's native API."""

import forerun

llm = forerun.load("HuggingFaceTB/SmolLM2-135M-Instruct")
messages = [{"role": "user", "content": "What is the capital of France?"}]
for chunk in llm.stream(messages, max_tokens=24):
    print(chunk.text, end="", flush=True)
print()
