"""The learner's torch model and the exported head, run natively, give the same probabilities."""

import model_factories
import numpy as np
import torch
from head_factories import generate_with_prefix_hit, record_draft_logits

from forerun.models.families import read_architecture
from forerun.models.weight_reader import WeightReader
from forerun.speculation.drafters.pointer import PointerDrafter
from forerun.training.corpus import LABEL_COUNT, TrainingSequence
from forerun.training.pointer import PointerLearner, _FlatBatch
from forerun.training.teacher import Teacher
from forerun.weights.checkpoint import Checkpoint


def create_sequence(model, feature_layers, token_ids):
    outputs = []
    hooks = [
        model.model.layers[layer - 1].register_forward_hook(lambda *call: outputs.append(call[2]))
        for layer in feature_layers
    ]
    model(torch.tensor([token_ids]))
    for hook in hooks:
        hook.remove()
    labels = torch.zeros(len(token_ids), LABEL_COUNT)
    hidden_states = torch.stack(outputs, 2)[0]
    return TrainingSequence(torch.tensor(token_ids), 1, hidden_states, labels.long(), labels)


@torch.no_grad()
def test_exported_head_matches_the_learner(tmp_path, monkeypatch):
    model = model_factories.create_random_model(num_hidden_layers=4)
    tokenizer = model_factories.create_byte_tokenizer()
    checkpoint = Checkpoint(model_factories.save_model(model, tmp_path / "target", tokenizer))
    architecture = read_architecture(checkpoint)
    learner = PointerLearner(str(tmp_path / "target"), architecture)
    other_sequence = create_sequence(model, learner.feature_layers, list(range(200, 250)))
    teacher = Teacher(WeightReader(architecture, checkpoint), [other_sequence], torch.device("cpu"))
    torch.manual_seed(0)
    weights = learner.initialize_weights(teacher, [other_sequence])
    weights["pattern_bias"] += 3  # So that positions and classes both have probability.
    (tmp_path / "head").mkdir()
    for name, content in learner.export_files(teacher, weights, []).items():
        (tmp_path / "head" / name).write_bytes(content)

    records = record_draft_logits(monkeypatch, PointerDrafter)
    llm = model_factories.load_llm(tmp_path / "target", tmp_path / "head")
    generate_with_prefix_hit(llm, tree=(6, 3, 2))
    assert {len(path) for _, path, _ in records[::11]} == {0, 1, 2, 3}
    vocabulary = torch.arange(architecture.vocabulary_size)[None]
    for token_ids, path, logits in records[::11]:
        # The other sequence of the batch must be invisible.
        batch = [other_sequence, create_sequence(model, learner.feature_layers, token_ids + path)]
        rows = _FlatBatch(batch, weights["fixed.ids"], architecture.vocabulary_size)
        context = learner._encode_context(teacher, weights, rows)
        roots = torch.tensor([len(other_sequence.token_ids) + len(token_ids) - 1])
        states = context.states[roots - 1]
        for step in range(len(path) + 1):
            states, probabilities = learner._run_step(weights, context, rows, roots, step, states)
        expected = rows.gather_probabilities(probabilities, vocabulary)[0]
        assert np.abs(np.exp(logits) - expected.numpy()).sum() < 0.03
