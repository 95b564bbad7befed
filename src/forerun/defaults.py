"""Constants that the command line needs before it imports torch, NumPy or Numba."""

# The best of the tested models that fits in 8 GB unquantized, and has a draft with its tokenizer.
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_MAX_QUEUE_SIZE = 256  # The server's limit on running and waiting completions.
