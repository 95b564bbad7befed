"""The published drafters that `draft="auto"` knows, by the target's Hub id."""

_GEMMA_4_SIZES = ("E2B", "E4B", "26B-A4B", "31B")
_QWEN3_5_SIZES = ("4B", "9B", "27B", "35B-A3B")

# A target's drafters are tried in this order. Heads come first, since they are trained for it. A
# draft model has at most about a tenth of its targets' size.
_TARGETS_BY_DRAFTER = {
    **{f"google/gemma-4-{x}-it-assistant": [f"google/gemma-4-{x}-it"] for x in _GEMMA_4_SIZES},
    "z-lab/gemma-4-31B-it-DFlash": ["google/gemma-4-31B-it"],
    **{f"z-lab/Qwen3-{n}B-DFlash-b16": [f"Qwen/Qwen3-{n}B"] for n in (4, 8)},
    "deepseek-ai/dspark_qwen3_14b_block7": ["Qwen/Qwen3-14B"],
    **{f"z-lab/Qwen3.5-{x}-DFlash": [f"Qwen/Qwen3.5-{x}"] for x in _QWEN3_5_SIZES},
    **{f"z-lab/gpt-oss-{n}b-DFlash": [f"openai/gpt-oss-{n}b"] for n in (20, 120)},
    "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat": ["meta-llama/Llama-3.1-8B-Instruct"],
    "HuggingFaceTB/SmolLM2-135M-Instruct": [
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "HuggingFaceTB/SmolLM3-3B",
    ],
    "HuggingFaceTB/SmolLM2-135M": ["HuggingFaceTB/SmolLM2-1.7B"],
    "openai-community/gpt2": ["openai-community/gpt2-large", "openai-community/gpt2-xl"],
    "Qwen/Qwen2.5-0.5B-Instruct": [f"Qwen/Qwen2.5-{n}B-Instruct" for n in (7, 14, 32, 72)],
    "Qwen/Qwen3-0.6B": [f"Qwen/Qwen3-{n}B" for n in (8, 14, 32)],
    "meta-llama/Llama-3.2-1B-Instruct": [f"meta-llama/Llama-3.1-{n}B-Instruct" for n in (8, 70)],
}


def list_published_drafters(target_name: str) -> list[str]:
    """Return Hub ids, best first."""
    return [
        drafter_name
        for drafter_name, target_names in _TARGETS_BY_DRAFTER.items()
        if target_name.lower() in map(str.lower, target_names)
    ]
