"""Initial EAGLE-3 weights, constructed to implement what gradient descent is slow to find.

The hidden state starts as the best linear prediction of the target's next output, and its first
channels encode the token at its own position. The newest token enters only through attention, so
most attention heads start as identity heads, which attend to their own position. The others start
as copy (induction) heads, which find that token earlier in the sequence and raise the logit of its
successor.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch.nn import functional

from forerun.layers.mlp import MLPConfig
from forerun.models.eagle_config import EagleConfig
from forerun.training.corpus import TrainingSequence
from forerun.training.linalg import (
    compute_channel_rms,
    compute_principal_axes,
    fit_inlier_regression,
    fit_ridge_regression,
    sample_matrix,
)
from forerun.training.teacher import Teacher, TensorDict

_IDENTITY_MATCH_SCORE = 12.0  # An identity head's attention score for its own position.
_COPY_MATCH_SCORE = 8.0  # A copy head's attention score for a matching token.
_IDENTITY_OUTPUT_SCALE = 0.25  # Magnitude of the identity heads' output.
_COPY_LOGIT_GAIN = 2.0  # What the copy heads add to the copied token's logit.


def create_initial_weights(
    config: EagleConfig, teacher: Teacher, batch: Sequence[TrainingSequence]
) -> TensorDict:
    architecture = config.architecture
    device = teacher.lm_head.device
    hidden_size = architecture.hidden_size
    intermediate_size = cast(MLPConfig, architecture.layers[0].mlp).intermediate_size
    head_dim = architecture.attention_configs[0].head_dim
    code_size = head_dim // 4 * 2  # Channels that encode the current token.
    ranked_tokens = teacher.tokens_by_frequency
    token_map = ranked_tokens[: config.draft_vocabulary_size].sort().values
    frequent_tokens = ranked_tokens[: max(config.draft_vocabulary_size // 4, hidden_size)]

    # The hidden state uses a basis in which every channel contributes equally to the logits.
    lm_head = teacher.lm_head - teacher.lm_head[frequent_tokens].mean(0)
    axis_rms, axes = compute_principal_axes(lm_head[frequent_tokens])
    labels = teacher.compute_head_inputs(batch) @ axes * axis_rms
    scale = labels.square().mean().sqrt()
    lm_head = lm_head @ axes / axis_rms * scale
    lm_head[:, :code_size] = 0

    # A token's code is its whitened embedding, with the largest axes first and the mean last.
    embeddings = functional.rms_norm(teacher.embedding, (hidden_size,))
    axis_rms, axes = compute_principal_axes(embeddings[frequent_tokens])
    axis_rms = axis_rms.flip(-1).roll(-1, -1)
    axes = axes.flip(-1).roll(-1, -1)
    code_projection = (axes / axis_rms).T

    features = torch.cat([sequence.hidden_states[:, :-1] for sequence in batch]).flatten(1)
    feature_rms = compute_channel_rms(features)
    token_ids = torch.cat([sequence.token_ids for sequence in batch])
    labels = labels.roll(-1, 0) / scale
    labels[:, :code_size] = embeddings[token_ids] @ code_projection[:code_size].T
    weights = {"fc.weight": fit_inlier_regression(features / feature_rms, labels)}
    codes = embeddings[frequent_tokens] @ code_projection.T
    weights |= _create_attention_weights(config, code_projection, codes, lm_head[frequent_tokens])

    for name in ("gate", "up"):
        weights[f"midlayer.mlp.{name}_proj.weight"] = sample_matrix(intermediate_size, hidden_size)
    weights["midlayer.mlp.down_proj.weight"] = 0.05 * sample_matrix(hidden_size, intermediate_size)
    for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
        weights[f"midlayer.{name}.weight"] = torch.ones(hidden_size, device=device)
    weights["norm.weight"] = torch.full((hidden_size,), 0.7, device=device)
    return {name: tensor.to(device) for name, tensor in weights.items()} | {
        "fixed.ids": token_map,
        "fixed.head": lm_head[token_map],
        "fixed.sizes": feature_rms,
    }


def _create_attention_weights(
    config: EagleConfig, code_projection: torch.Tensor, codes: torch.Tensor, lm_head: torch.Tensor
) -> TensorDict:
    """`codes` and `lm_head` have a row for each frequent token."""
    hidden_size = config.architecture.hidden_size
    attention_config = config.architecture.attention_configs[0]
    head_dim = attention_config.head_dim
    device = code_projection.device
    # Channel counts. The identity heads precede the copy heads.
    total_size = attention_config.query_head_count * head_dim
    copy_size = attention_config.query_head_count // 3 * head_dim
    identity_size = total_size - copy_size
    q, k, v = 0.1 * torch.randn(3, total_size, 2 * hidden_size, device=device) / hidden_size**0.5
    output = torch.empty(hidden_size, total_size, device=device)

    identity_gain = (_IDENTITY_MATCH_SCORE / head_dim**0.5) ** 0.5
    for matrix in (q, k):
        matrix[:identity_size, :hidden_size] += identity_gain * code_projection[:identity_size]
    v[:identity_size, :hidden_size] += code_projection[:identity_size]
    noise = torch.randn(hidden_size, identity_size, device=device)
    output[:, :identity_size] = _IDENTITY_OUTPUT_SCALE * noise / identity_size**0.5

    # RoPE's lowest-frequency channels barely rotate, so a match scores equally at any distance.
    channel_pair_count = head_dim // 4
    channels = torch.arange(head_dim).view(2, -1)[:, -channel_pair_count:].flatten()
    copy_gain = (_COPY_MATCH_SCORE * head_dim**0.5 / len(channels)) ** 0.5
    for start in range(identity_size, total_size, head_dim):
        q[start + channels, :hidden_size] += copy_gain * code_projection[: len(channels)]
        k[start + channels, hidden_size + torch.arange(len(channels))] += copy_gain
    if copy_size:
        v[identity_size:, :hidden_size] += code_projection[:copy_size]
        copy_projection = fit_ridge_regression(codes[:, :copy_size], lm_head)
        mean_logit_gain = (codes[:, :copy_size] @ copy_projection.T * lm_head).sum(1).mean()
        output[:, identity_size:] = copy_projection * _COPY_LOGIT_GAIN / mean_logit_gain
    projections = {"q": q, "k": k, "v": v, "o": output}
    return {
        f"midlayer.self_attn.{name}_proj.weight": matrix.clone()
        for name, matrix in projections.items()
    }
