"""Measures the speed and accuracy of early exit at several confidence thresholds."""

from collections.abc import Sequence

from forerun.llm import LLM

THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95)


def compare_thresholds(
    llm: LLM, prompts: Sequence[list[int]], max_tokens: int = 64
) -> list[dict[str, float]]:
    """Return a row for each threshold, from greedy decoding.

    "speed" is relative to plain decoding, "agreement" is the fraction of tokens that the full model
    would choose after the same prefix, and "layers" is the mean number of layers run per token.
    """
    thresholds = (0, *THRESHOLDS)  # 0 is the baseline, without early exit.
    token_counts = dict.fromkeys(thresholds, 0.0)
    seconds = dict.fromkeys(thresholds, 0.0)
    match_counts = dict.fromkeys(thresholds, 0.0)
    layer_counts = dict.fromkeys(thresholds, 0.0)
    llm.generate(prompts[0][:1], max_tokens=2, early_exit=1.0)  # Loads the exit heads.
    for prompt in prompts:
        for threshold in thresholds:
            result = llm.generate(
                prompt,
                max_tokens=max_tokens,
                temperature=0,
                speculate=False,
                early_exit=threshold or False,
            )
            token_counts[threshold] += len(result.tokens)
            seconds[threshold] += (
                result.stats.decode_seconds * len(result.tokens) / max(result.stats.passes, 1)
            )
            if threshold:
                logits = llm.logits(prompt + result.tokens[:-1])[len(prompt) - 1 :]
                pairs = zip(logits.argmax(1).tolist(), result.tokens, strict=True)
                match_counts[threshold] += sum(expected == actual for expected, actual in pairs)
                layer_counts[threshold] += sum(result.exit_layers)
    rows = []
    for threshold in THRESHOLDS:
        token_count = token_counts[threshold]
        rows.append(
            {
                "threshold": threshold,
                "speed": token_count * seconds[0] / (token_counts[0] * seconds[threshold] or 1),
                "agreement": match_counts[threshold] / token_count,
                "layers": layer_counts[threshold] / token_count,
            }
        )
    return rows
