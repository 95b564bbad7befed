"""Speed up a transformers model without changing the code around it."""

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import forerun.hf

model_id = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(model_id)
model = AutoModelForCausalLM.from_pretrained(model_id)
messages = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
forerun.hf.generate(model, **inputs, max_new_tokens=24, streamer=streamer)
