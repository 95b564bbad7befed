"""A custom decode loop: ban a word for two tokens, and print each step's top probability."""

import forerun
from forerun import stepwise

llm = forerun.load("HuggingFaceTB/SmolLM2-135M-Instruct")
prompt = llm.tokenizer.encode("The capital of France is")
first_two_columns = stepwise.Columns(len(prompt), len(prompt) + 2)
generator = stepwise.Generator(
    llm,
    [prompt],
    stopping_criteria=[stepwise.MaxLength(len(prompt) + 24)],
    logits_processors=[stepwise.Disallow(llm.tokenizer.encode(" Paris"), when=first_two_columns)],
    token_selector=stepwise.Argmax(),
)
for token in generator:
    if token.logits is not None:
        print(f"{token.logits.softmax(-1).max():4.0%}  {llm.tokenizer.decode(token.id)!r}")
