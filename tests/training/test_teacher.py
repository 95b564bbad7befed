"""The teacher's logits are the target's, including a family's logit scale and softcap."""

import pytest
import torch
import transformers

from forerun.models.families import read_architecture
from forerun.models.weight_reader import WeightReader
from forerun.training.corpus import TrainingSequence
from forerun.training.teacher import Teacher
from forerun.weights.checkpoint import Checkpoint

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,
    "tie_word_embeddings": True,
}


@pytest.mark.parametrize(
    "config",
    [
        transformers.LlamaConfig(**SIZES),
        transformers.GraniteConfig(**SIZES, logits_scaling=8.0),
        transformers.Gemma2Config(**SIZES, head_dim=16, final_logit_softcapping=3.0),
    ],
    ids=lambda config: config.model_type,
)
@torch.no_grad()
def test_teacher_logits_match_transformers(config, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    outputs = []
    model.model.layers[-1].register_forward_hook(lambda *call: outputs.append(call[2]))
    token_ids = torch.arange(4, 24)
    expected = model(token_ids[None]).logits[0]
    no_labels = torch.zeros(len(token_ids), 0)
    batch = [TrainingSequence(token_ids, 1, outputs[0][0, :, None], no_labels, no_labels)]
    checkpoint = Checkpoint(tmp_path)
    reader = WeightReader(read_architecture(checkpoint), checkpoint)
    teacher = Teacher(reader, batch, torch.device("cpu"))
    scored_tokens = torch.arange(0, 64, 3)
    actual = teacher.compute_logits(teacher.compute_head_inputs(batch), scored_tokens)
    torch.testing.assert_close(actual, expected[:, scored_tokens], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(teacher.embedding, model.get_input_embeddings().weight)
