"""Measures how far the kernels' logits are from transformers' on the same GGUF files' values.

    python benchmarks/gguf_accuracy.py model-Q4_K_M.gguf model-Q8_0.gguf --draft draft.gguf

The files must hold Llamas. The reference has their values in float32, so the difference is the
rounding of activations and of the KV cache. With --draft, it also checks that each drafter leaves
the text unchanged.
"""

import argparse
from pathlib import Path

import gguf
import torch
import transformers
from transformers.initialization import no_init_weights

import forerun

TEXT_PATH = Path(__file__).parent.parent / "LICENSE"
PROMPT = [{"role": "user", "content": "Explain in a few lines how a hash table works."}]


def load_reference(path: Path) -> transformers.PreTrainedModel:
    """A Llama with the values that the `gguf` package dequantizes."""
    config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = tensors.get(names.get_name(name, (".weight",)), tensors["token_embd.weight"])
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, config.head_dim // 2, 2, config.hidden_size).transpose(1, 2)
        parameter.data = values.reshape(parameter.shape)
    return model.eval()


def measure_divergence(path: Path, token_count: int, threads: int | None) -> float:
    """The mean KL divergence over a chat prompt, its reply and a document."""
    llm = forerun.load(path, draft=None, threads=threads)
    token_ids = llm.tokenizer.apply_chat_template(
        PROMPT, add_generation_prompt=True, return_dict=False
    )
    token_ids += llm.generate(token_ids, max_tokens=token_count // 4, temperature=0).tokens
    token_ids += llm.tokenizer.encode(" ".join(TEXT_PATH.read_text().split()))
    token_ids = token_ids[:token_count]
    logprobs = torch.as_tensor(llm.logits(token_ids)).log_softmax(-1)
    del llm
    reference = load_reference(path)
    with torch.no_grad():
        expected = reference(torch.tensor([token_ids])).logits[0].log_softmax(-1)
    return float((expected.exp() * (expected - logprobs)).sum(-1).mean())


def has_same_text(path: Path, drafts: list[str], threads: int | None) -> bool:
    texts = {
        forerun.load(path, draft=draft, threads=threads)
        .generate(PROMPT, max_tokens=32, temperature=0.7, seed=1)
        .text
        for draft in (None, "lookup", *drafts)
    }
    return len(texts) == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--draft", action="append", default=[])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    for path in arguments.paths:
        divergence = measure_divergence(path, arguments.tokens, arguments.threads)
        print(f"{path.name}: mean KL {divergence:.5f}", flush=True)
        if arguments.draft:
            is_same = has_same_text(path, arguments.draft, arguments.threads)
            print(f"{path.name}: {'the same' if is_same else 'DIFFERENT'} text with each drafter")


if __name__ == "__main__":
    main()
