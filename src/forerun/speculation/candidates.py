"""Kernels over one sequence's pool of candidate tokens, and the scoring that merges drafters.

The probability that a candidate follows its parent is a softmax over its siblings and a "none of
them" class, with log-odds linear in the features of all drafters. A feature row holds a constant 1,
the sampler's noise for that token, and then each drafter's features.

`weights` is [2, features]: row 0 for nodes that no neural drafter has expanded, row 1 for the rest.
"""

import numpy as np

from forerun.jit import jit
from forerun.sampling.noise import compute_gumbel, compute_uniform, derive_position_key

# (nodes, features, top_tokens, weights, drafter_info, noise_parameters). `top_tokens` is [nodes,
# drafters]: a neural drafter's best child of each node that it has expanded. `drafter_info` is
# (drafter index, its first feature column, whether it is neural, whether trees may branch).
# `noise_parameters` is (seed, position of the root's children, temperature).
type MergeContext = tuple[
    np.ndarray, np.ndarray, np.ndarray, np.ndarray, DrafterInfo, tuple[int, int, float]
]
type DrafterInfo = tuple[int, int, bool, bool]

MAX_CANDIDATES = 4096
SHARED_FEATURE_COUNT = 2
MAX_NOISE_WEIGHT = 2.0  # The sampler's noise is weighted by the temperature, up to this value.
_LEARNING_RATE = 0.02
_GUMBEL_MEAN = 0.577


@jit
def initialize_node(nodes: np.ndarray, index: int, token: int, parent: int, source: int) -> None:
    node = nodes[index]
    node["token"] = token
    node["parent"] = parent
    node["depth"] = 0
    node["source"] = source
    node["expanded_mask"] = 0
    node["last_child"] = -1
    node["previous_sibling"] = -1
    node["has_forced_child"] = 0
    node["probability"] = 1.0
    node["score"] = 1.0
    node["miss_probability"] = 1.0
    node["model_free_token"] = -1
    node["has_neural_children"] = 0
    if parent >= 0:
        parent_node = nodes[parent]
        node["depth"] = parent_node["depth"] + 1
        node["previous_sibling"] = parent_node["last_child"]
        parent_node["last_child"] = index


@jit
def find_child(nodes: np.ndarray, parent: int, token: int) -> int:
    """Return the index of the child of `parent` that holds `token`, or -1."""
    child = nodes[parent]["last_child"]
    while child >= 0 and nodes[child]["token"] != token:
        child = nodes[child]["previous_sibling"]
    return int(child)


@jit
def find_best_child(nodes: np.ndarray, parent: int) -> int:
    """Return the index of the most probable child of `parent`, or -1."""
    child: int = nodes[parent]["last_child"]
    best_child = child
    while child >= 0:
        if nodes[child]["probability"] > nodes[best_child]["probability"]:
            best_child = child
        child = nodes[child]["previous_sibling"]
    return best_child


@jit
def rank_children(nodes: np.ndarray, parent: int) -> np.ndarray:
    """Return child indices by descending probability. Ties keep the order of proposal."""
    children = np.nonzero(nodes["parent"] == parent)[0]
    return np.take(children, np.argsort(-nodes["probability"][children], kind="mergesort"))


@jit
def add_children(
    nodes: np.ndarray,
    node_count: int,
    node_indices: np.ndarray,
    tokens: np.ndarray,
    probabilities: np.ndarray,
) -> int:
    """Add a sole drafter's candidates with its own probabilities. Returns the new node count."""
    for row, parent in enumerate(node_indices):
        for rank in range(tokens.shape[1]):
            if tokens[row, rank] >= 0 and node_count < len(nodes):
                initialize_node(nodes, node_count, tokens[row, rank], parent, 0)
                nodes[node_count]["probability"] = probabilities[row, rank]
                nodes[node_count]["score"] = probabilities[row, rank] * nodes[parent]["score"]
                node_count += 1
    return node_count


@jit
def _prune_to_chain(nodes: np.ndarray) -> None:
    """Zero the score of every node that is not on the greedy path from the root."""
    for index in range(1, len(nodes)):
        nodes[index]["score"] = 0.0
    parent = 0
    child = find_best_child(nodes, parent)
    while child >= 0:
        nodes[child]["score"] = nodes[parent]["score"] * nodes[child]["probability"]
        parent = child
        child = find_best_child(nodes, child)


@jit
def merge_proposal(
    context: MergeContext,
    node_count: int,
    node_indices: np.ndarray,
    tokens: np.ndarray,
    proposed_features: np.ndarray,
) -> int:
    """Add a drafter's proposal to the pool and recompute the scores. Returns the new node count."""
    nodes, features, top_tokens, weights, drafter_info, noise_parameters = context
    source, first_column, is_neural, allows_branching = drafter_info
    seed, position, temperature = noise_parameters
    for row in range(len(node_indices)):
        parent_node = nodes[node_indices[row]]
        parent_node["expanded_mask"] |= 1 << source
        top_tokens[node_indices[row], source] = max(tokens[row, 0], 0) if is_neural else -1
        if parent_node["has_forced_child"]:
            continue
        key = derive_position_key(seed, position + parent_node["depth"])
        for rank in range(tokens.shape[1]):
            token = tokens[row, rank]
            if token < 0 or node_count >= MAX_CANDIDATES:
                continue
            child = find_child(nodes, node_indices[row], token)
            if child < 0:
                child = node_count
                node_count += 1
                initialize_node(nodes, child, token, node_indices[row], source)
                features[child, :] = 0.0
                features[child, 0] = 1.0
                if temperature > 0:
                    noise = compute_gumbel(compute_uniform(key, token)) - _GUMBEL_MEAN
                    features[child, 1] = min(temperature, MAX_NOISE_WEIGHT) * noise
            for column in range(proposed_features.shape[2]):
                features[child, first_column + column] = proposed_features[row, rank, column]
        if is_neural:
            parent_node["has_neural_children"] = 1
        _update_child_probabilities(nodes, features, node_indices[row], weights)
    for index in range(1, node_count):
        node = nodes[index]
        node["score"] = node["probability"] * nodes[node["parent"]]["score"]
    if not allows_branching:
        _prune_to_chain(nodes[:node_count])
    return node_count


@jit
def _update_child_probabilities(
    nodes: np.ndarray, features: np.ndarray, parent: int, weights: np.ndarray
) -> None:
    parent_node = nodes[parent]
    is_model_free = not parent_node["has_neural_children"]
    weight_row = 0 if is_model_free else 1

    total = 1.0  # The "none of them" class has log-odds 0.
    child = parent_node["last_child"]
    while child >= 0:
        log_odds = 0.0
        for column in range(features.shape[1]):
            log_odds += weights[weight_row, column] * features[child, column]
        nodes[child]["probability"] = np.exp(min(log_odds, 30.0))
        total += nodes[child]["probability"]
        child = nodes[child]["previous_sibling"]

    best_probability = 0.0
    child = parent_node["last_child"]
    while child >= 0:
        nodes[child]["probability"] /= total
        if is_model_free and nodes[child]["probability"] > best_probability:
            best_probability = nodes[child]["probability"]
            parent_node["model_free_token"] = nodes[child]["token"]
            parent_node["miss_probability"] = 1 - best_probability
        child = nodes[child]["previous_sibling"]


@jit
def select_best_nodes(
    nodes: np.ndarray,
    min_score: float,
    depth_limit: int,
    excluded_mask: int,
    required_parent_mask: int,
    max_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and scores of up to `max_count` eligible nodes, by descending score.

    A node is eligible if its score exceeds `min_score`, its depth is less than `depth_limit`, its
    `expanded_mask` has no bit of `excluded_mask`, and its parent's has all `required_parent_mask`.
    Ties go to the lower index, so parents precede their children.
    """
    indices = np.empty(max_count + 1, np.int32)
    scores = np.empty(max_count + 1, np.float32)
    count = 0
    for index in range(len(nodes)):
        node = nodes[index]
        if index:
            parent_mask = nodes[node["parent"]]["expanded_mask"]
            if parent_mask & required_parent_mask != required_parent_mask:
                continue
        if (
            node["score"] > min_score
            and node["depth"] < depth_limit
            and not node["expanded_mask"] & excluded_mask
        ):
            rank = count
            count = min(count + 1, max_count)
            while rank > 0 and node["score"] > scores[rank - 1]:
                indices[rank] = indices[rank - 1]
                scores[rank] = scores[rank - 1]
                rank -= 1
            indices[rank] = index
            scores[rank] = node["score"]
    return indices[:count], scores[:count]


@jit
def update_weights(
    nodes: np.ndarray,
    features: np.ndarray,
    top_tokens: np.ndarray,
    weights: np.ndarray,
    committed_tokens: np.ndarray,
    acceptance_counts: np.ndarray,
) -> None:
    """Take a gradient step on `weights` at each node on the path of `committed_tokens`.

    Sets `acceptance_counts` [drafters, 2] to two sums over the nodes that each neural drafter
    expanded: how many it predicted correctly where the model-free drafters did not, and the
    model-free drafters' miss probability.
    """
    index = 0
    for source in range(len(acceptance_counts)):
        acceptance_counts[source, 0] = 0.0
        acceptance_counts[source, 1] = 0.0
    for token in committed_tokens:
        parent_node = nodes[index]
        is_model_free = not parent_node["has_neural_children"]
        weight_row = 0 if is_model_free else 1
        for source in range(len(acceptance_counts)):
            if parent_node["expanded_mask"] >> source & 1 and top_tokens[index, source] >= 0:
                is_hit = top_tokens[index, source] == token != parent_node["model_free_token"]
                acceptance_counts[source, 0] += is_hit and not parent_node["has_forced_child"]
                acceptance_counts[source, 1] += parent_node["miss_probability"]
        child = parent_node["last_child"]
        while child >= 0:
            error = (nodes[child]["token"] == token) - nodes[child]["probability"]
            for column in range(features.shape[1]):
                weights[weight_row, column] += _LEARNING_RATE * error * features[child, column]
            child = nodes[child]["previous_sibling"]
        index = find_child(nodes, index, token)
        if index < 0:
            break
