"""Regenerate tests/fixtures/heads: tiny heads saved by `speculators`, with the logits that it gives for them.

speculators needs an older transformers than specplan does, so run this in an environment of its own. Its
torchvision and torchaudio are not needed, and would bring a CUDA build of torch:

    python -m venv /tmp/speculators && . /tmp/speculators/bin/activate
    pip install torch==2.13.0 transformers==5.19.0 aiohttp 'datasets<=5.1' httpx loguru openai protobuf \
        psutil pydantic-settings
    pip install --no-deps speculators==0.9.0 hs-connectors==0.9.0
    python scripts/head_fixtures.py

expected.safetensors holds `text`, and for each head [lengths, depth, vocabulary]: its logits after the first
2, 3, ... tokens of the text, when it is given the text's next tokens as those that it drafted.
"""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models import DFlashDraftModel, DSparkDraftModel, Eagle3DraftModel, MTPDraftModel
from speculators.models.dspark import core as dspark_core
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig, AutoModelForCausalLM

FOLDER = Path(__file__).parent.parent / "tests" / "fixtures" / "heads"
VOCAB, KEPT, TOKENS, STARTS, DEPTH = 24, 10, 16, 9, 3
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    "rms_norm_eps": 1e-3,
    "bos_token_id": None,
    "eos_token_id": None,
}


def layers(kind: str, count: int, **changes):
    return AutoConfig.for_model(kind, num_hidden_layers=count, attn_implementation="eager", **SIZES | changes)


def scramble(model):
    """Norms of 1 and biases of 0 would hide faults."""
    for parameter in model.parameters():
        parameter.copy_(torch.randn_like(parameter) * 0.3 + (parameter.dim() == 1))
    return model.eval()


def build(kind, target, **settings):
    proposal = SpeculatorsConfig(
        algorithm=kind.config_class.model_fields["speculators_model_type"].default,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DEPTH)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=["Qwen3ForCausalLM"]),
    )
    head = scramble(kind(kind.config_class(speculators_config=proposal, **settings)))
    if kind is not Eagle3DraftModel:  # the only one that is saved with its embedding
        head.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
    if head.use_draft_vocab:
        kept = torch.randperm(VOCAB)[:KEPT].sort().values
        head.load_vocab_mappings(torch.isin(torch.arange(VOCAB), kept), kept - torch.arange(KEPT))
    elif kind is not Eagle3DraftModel:
        head.lm_head.weight.copy_(target.lm_head.weight)
    return head


def eagle3_logits(head, text, states):
    steps = []
    head.lm_head.register_forward_hook(lambda _module, _inputs, logits: steps.append(logits[0, :STARTS]))
    features = torch.cat([states[layer] for layer in head.target_layer_ids], -1)
    head(features[:, :-1], text[:, 1:], torch.zeros_like(text[:, 1:]), ttt_steps=DEPTH)
    return torch.stack(steps, 1)


def mtp_logits(head, text, states):
    """Only the first step: in training, its later steps do not attend to the earlier ones' keys."""
    return head(text, states[-1])[0][0][0, :STARTS, None]


def block_logits(head, text, states):
    features = torch.cat([states[layer] for layer in head.target_layer_ids], -1)
    anchors = torch.zeros_like(text, dtype=torch.float)
    anchors[:, 1 : 1 + STARTS] = 1
    inputs = (features, text, anchors, states[-1], torch.zeros_like(text))
    if isinstance(head, DSparkDraftModel):  # only its loss is shown the corrected logits
        dspark_core.compute_metrics = lambda logits, *_arguments, **_options: (logits, {})
        logits = head(*inputs, max_anchors=STARTS)[1]
    else:
        logits = head._backbone_forward(*inputs, max_anchors=STARTS)[1]
    return logits.view(STARTS, head.block_size, -1)[:, -DEPTH:]


def cases():
    eagle = {"eagle_aux_hidden_state_layer_ids": [1, 2, 3], "draft_vocab_size": KEPT}
    block = {"aux_hidden_state_layer_ids": [1, 3], "mask_token_id": 5, "draft_vocab_size": KEPT}
    windowed = {
        "use_sliding_window": True,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    newer = {"norm_before_residual": True, "norm_output": True}
    yield "eagle3", Eagle3DraftModel, layers("llama", 1), eagle
    yield "eagle3-normed", Eagle3DraftModel, layers("llama", 1), eagle | newer | {"norm_before_fc": True}
    whole = {"fc_norm": True, "draft_vocab_size": VOCAB}
    yield "eagle3-deep", Eagle3DraftModel, layers("qwen3", 2, attention_bias=True), eagle | whole
    yield "mtp", MTPDraftModel, layers("qwen3", 4), {}
    shared = {"block_size": DEPTH + 1, "draft_vocab_size": VOCAB}
    yield "dflash", DFlashDraftModel, layers("qwen3", 2, **windowed), block | shared
    yield "dspark", DSparkDraftModel, layers("qwen3", 2), block | {"block_size": DEPTH, "markov_rank": 6}


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    target = scramble(AutoModelForCausalLM.from_config(layers("qwen3", 4)))
    target.save_pretrained(FOLDER / "target")
    text = torch.randint(VOCAB, (1, TOKENS))
    states = target(text, output_hidden_states=True).hidden_states
    expected = {"text": text[0]}
    for name, kind, layer_config, settings in cases():
        head = build(kind, target, transformer_layer_config=layer_config, **settings)
        head.save_pretrained(FOLDER / name)
        run = {Eagle3DraftModel: eagle3_logits, MTPDraftModel: mtp_logits}.get(kind, block_logits)
        logits = run(head, text, states)
        expected[name] = torch.full((*logits.shape[:2], VOCAB), -torch.inf)
        expected[name][:, :, head.t2d if head.use_draft_vocab else slice(None)] = logits
    save_file(expected, FOLDER / "expected.safetensors")
    for code in FOLDER.glob("*/*.py"):  # save_pretrained may copy the package's own source
        code.unlink()


if __name__ == "__main__":
    main()
