"""Templates of user messages, which the target completes to make its own training prompts.

The templates are model-written. An unprompted model writes few of the tasks that users bring, so
they start it on chat, factual questions, arithmetic, code, translation and work on a passage.
"""

import random
import re
from collections.abc import Iterable
from typing import NamedTuple


class Gap(NamedTuple):
    """A span that the target generates."""

    min_tokens: int
    max_tokens: int
    stop: tuple[str, ...] = ()


_GAPS = {
    "sentence": Gap(4, 40, ("?", ".", "\n")),
    "paragraph": Gap(12, 80, ("?", "\n")),
    "request": Gap(4, 80),
    "passage": Gap(100, 200),
}
# {word} and {name} are a random lowercase and a capitalized word, each with a leading space.
_TEMPLATES = (
    *["{request}"] * 4,
    "Write a{request}",
    "Write a short story about{word}{sentence}",
    "Write an email{sentence}",
    "Write a blog post about{word}{sentence}",
    "Write a Python function{paragraph}",
    "Imagine you are{request}",
    "Explain{word}{sentence}",
    "Describe the{word}{sentence}",
    "How can I{paragraph}",
    "What are some{word}{sentence}",
    "Tell me about{name}{sentence}",
    "Who{sentence}",
    "Who was the{word}{sentence}",
    "When did{name}{sentence}",
    "Where is{name}{sentence}",
    "What is the{word}{sentence}",
    "Why{sentence}",
    "Solve this word problem:{name} has{paragraph}",
    "Maria bought{paragraph}",
    "Tom earns ${paragraph}",
    "A{word} costs ${paragraph}",
    "There are{paragraph}",
    "If a{word}{paragraph}",
    "Translate from German into English: Die{sentence}",
    "Translate this French sentence into English: Le{sentence}",
    "Translate into Spanish: The{word}{sentence}",
    "Summarize this news report.\n\nOn Monday,{name}{passage}",
    "Give a summary of the article: A{word}{passage}",
    "In 19{passage}\n\nWhat are the main points above?",
    "From an encyclopedia:{name}{passage}\n\nQuestion: Wh{sentence}",
    "The{name}{passage}\nWho{sentence}",
    "Rewrite the following in plainer words:\nThe{word}{paragraph}",
)


class PromptSampler:
    def __init__(self, words: Iterable[str], generator: random.Random) -> None:
        """`words` are decoded tokens. The whole words among them diversify the topics."""
        self._random = generator
        whole_words = [word for word in words if re.fullmatch(" [A-Za-z][a-z]{3,}", word)]
        self._words = {
            "word": [word for word in whole_words if word.islower()] or [" day"],
            "name": [word for word in whole_words if not word.islower()] or [" Paris"],
        }

    def sample_parts(self) -> list[str | Gap]:
        """Return one message as its literal texts and the gaps between them."""
        template = re.sub(
            "{(word|name)}",
            lambda match: self._random.choice(self._words[match[1]]),
            self._random.choice(_TEMPLATES),
        )
        parts = re.split("{(.*?)}", template)
        return [_GAPS[part] if index % 2 else part for index, part in enumerate(parts) if part]
