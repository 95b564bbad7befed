"""Checks that a row's logits depend on its own tokens only, on any back end."""

import random

from forerun.models.base import SequenceInput


def compute_logits_alone(model, token_ids):
    """The logits after `token_ids`, from a cache of its own."""
    cache = model.create_kv_cache()
    model.prefill(cache, token_ids)
    return model.project_logits_to_host(model.forward([SequenceInput(cache, token_ids[-1:])]))[
        0
    ].copy()


def check_random_trees(model, reference, compare, seed, steps=4, lengths=None, max_nodes=15):
    """Grow a ragged batch by random prompt chunks and random trees, keeping a random branch."""
    rng = random.Random(seed)
    lengths = lengths or (1, 58, rng.randrange(2, 140))
    sequences = [rng.choices(range(260), k=length) for length in lengths]
    caches = [model.create_kv_cache() for _ in sequences]
    for cache, token_ids in zip(caches, sequences, strict=True):
        while len(cache) < len(token_ids) - 1:
            model.prefill(
                cache, token_ids[: len(cache) + rng.randrange(2, max(50, len(token_ids) // 3))]
            )
    for _ in range(steps):
        sequence_inputs, paths = [], []
        for cache, token_ids in zip(caches, sequences, strict=True):
            nodes = range(1, rng.randrange(max_nodes))
            parents = [-1, *(rng.randrange(max(0, node - 4), node) for node in nodes)]
            tokens = [token_ids[-1], *rng.sample(range(260), len(parents) - 1)]
            tree_paths = []
            for token, parent in zip(tokens, parents, strict=True):
                tree_paths.append([*tree_paths[parent], token] if parent >= 0 else token_ids)
            sequence_inputs.append(
                SequenceInput(cache, tokens, [len(cache) + parent for parent in parents])
            )
            paths.append(tree_paths)
        logits = model.project_logits_to_host(model.forward(sequence_inputs)).copy()
        for row, path in zip(logits, (path for tree in paths for path in tree), strict=True):
            compare(row, compute_logits_alone(reference, path))
        sequences = [[*rng.choice(tree_paths), rng.randrange(260)] for tree_paths in paths]
        for cache, token_ids in zip(caches, sequences, strict=True):
            cache.commit_accepted_tokens(token_ids)
            assert cache.tokens == token_ids[:-1]
