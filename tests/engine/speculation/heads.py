"""The published draft heads, built from transformers' layers with the published tensor names, and without a cache."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import LlamaConfig
from transformers.modeling_layers import MtpLayer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding


class Head(nn.Module):
    """`forward` takes tokens, and for each the state of the position before it. It returns their own states."""

    def __init__(self, target):
        super().__init__()
        self.__dict__["target"] = target  # Not a submodule, so it is not saved.

    def randomize(self):
        for name, tensor in self.state_dict().items():
            if tensor.is_floating_point():
                tensor.normal_(1.0, 0.2) if "norm" in name else tensor.normal_(0.0, 0.1)
        return self.eval()

    def read_target(self, tokens):
        return self.target.model(tokens).last_hidden_state

    def logits(self, state):
        return self.target.lm_head(state)

    @torch.no_grad()
    def chain(self, tokens, drafts):
        """The logits for each of `drafts`, given `tokens` and the drafts before it."""
        states, found = self.read_target(torch.tensor([tokens[:-1]])), []
        for depth in range(len(drafts)):
            inputs = torch.tensor([tokens[1:] + drafts[:depth]])
            count = inputs.shape[1]
            mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
            state = self(inputs, states, mask, self.rotary(states, torch.arange(count)[None]))[:, -1:]
            found.append(self.logits(state)[0, 0])
            states = torch.cat([states, state], dim=1)
        return torch.stack(found)


def _llama_config(target, **more):
    """With RoPE settings of its own, and fewer positions than the target, as published."""
    shape = {name: getattr(target.config, name) for name in ("vocab_size", "hidden_size")}
    sizes = {"intermediate_size": 80, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    config = LlamaConfig(**shape, **sizes, max_position_embeddings=64, architectures=["LlamaForCausalLM"], **more)
    config._attn_implementation = "eager"
    return config


class Eagle(Head):
    def __init__(self, target, bias=True):
        super().__init__(target)
        self.config = config = _llama_config(target, bias=bias, rope_parameters={"rope_theta": 500.0})
        self.rotary = LlamaRotaryEmbedding(config)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias)
        self.layers = nn.ModuleList([LlamaDecoderLayer(config, 0)])
        self.layers[0].input_layernorm = nn.Identity()

    def forward(self, tokens, states, mask, angles):
        joined = self.fc(torch.cat([self.target.model.embed_tokens(tokens), states], dim=-1))
        return self.layers[0](joined, attention_mask=mask, position_embeddings=angles)

    def save(self, folder):
        self.config.save_pretrained(folder)
        table = self.target.model.embed_tokens.weight.detach()
        torch.save({**self.state_dict(), "embed_tokens.weight": table}, folder / "pytorch_model.bin")


class Eagle3(Head):
    def __init__(self, target, layer_ids=None):
        super().__init__(target)
        width, vocabulary, depth = target.config.hidden_size, target.config.vocab_size, len(target.model.layers)
        self.ids = torch.tensor([token for token in range(vocabulary) if token % 3])
        self.taps = [index + 1 for index in layer_ids] if layer_ids else [2, depth // 2, depth - 3]
        named = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": layer_ids}} if layer_ids else {}
        self.config = config = _llama_config(target, draft_vocab_size=len(self.ids), **named)
        self.rotary = LlamaRotaryEmbedding(config)
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.midlayer = LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm, self.norm = (LlamaRMSNorm(width, config.rms_norm_eps) for _ in range(2))
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * width, outputs, bias=False))
        self.lm_head = nn.Linear(width, len(self.ids), bias=False)
        self.register_buffer("d2t", self.ids - torch.arange(len(self.ids)))
        self.register_buffer("t2d", torch.isin(torch.arange(vocabulary), self.ids))

    def read_target(self, tokens):
        entering = self.target.model(tokens, output_hidden_states=True).hidden_states
        return self.fc(torch.cat([entering[layer] for layer in self.taps], dim=-1))

    def forward(self, tokens, states, mask, angles):
        layer = self.midlayer
        embedded = layer.input_layernorm(self.target.model.embed_tokens(tokens))
        joined = torch.cat([embedded, layer.hidden_norm(states)], dim=-1)
        states = states + layer.self_attn(joined, position_embeddings=angles, attention_mask=mask)[0]
        return states + layer.mlp(layer.post_attention_layernorm(states))

    def logits(self, state):
        logits = torch.full((*state.shape[:-1], len(self.t2d)), -torch.inf)
        logits[..., self.ids] = self.lm_head(self.norm(state))
        return logits

    def save(self, folder):
        self.config.save_pretrained(folder)
        save_file(self.state_dict(), folder / "model.safetensors")


class NextN(Head):
    """transformers' own multi-token prediction layer."""

    def __init__(self, target):
        super().__init__(target)
        self.index = target.config.num_hidden_layers
        config = copy.deepcopy(target.config)
        if hasattr(config, "mlp_layer_types"):
            config.mlp_layer_types = [*config.mlp_layer_types, "sparse"]
        if hasattr(config, "indexer_types"):
            config.indexer_types = [*config.indexer_types, "full"]
        self.layer = MtpLayer(config, type(target.model.layers[0]), type(target.model.norm), self.index)
        if hasattr(config, "indexer_types"):  # GLM-5's layers also return their selection.
            self.layer.mtp_block.register_forward_hook(lambda layer, inputs, outputs: outputs[0])
        self.rotary = target.model.rotary_emb

    def forward(self, tokens, states, mask, angles):
        if hasattr(self.target.config, "index_topk"):
            mask = self._sparse_mask(tokens)
        return self.layer(self.target.model.embed_tokens(tokens), states, angles, mask, None, None)

    def _sparse_mask(self, tokens):
        """The one that the target's layers get, since its form differs between releases of transformers."""
        masks, layer = [], self.target.model.layers[0]
        with layer.register_forward_pre_hook(lambda *call: masks.append(call[2]["attention_mask"]), with_kwargs=True):
            self.target.model(tokens, use_cache=False)
        return masks[0]

    def _tensors(self, index):
        found = {}
        for name, tensor in self.layer.state_dict().items():
            found[name.removeprefix("mtp_block.").replace("post_norm.", "shared_head.norm.")] = tensor
        fused = zip(found.pop("mlp.experts.gate_up_proj"), found.pop("mlp.experts.down_proj"), strict=True)
        for expert, (gate_up, down) in enumerate(fused):
            for name, matrix in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                found[f"mlp.experts.{expert}.{name}_proj.weight"] = matrix.clone()
        return {f"model.layers.{index}.{name}": tensor for name, tensor in found.items()}

    def add_to(self, folder):
        """As the last layer of the target's own checkpoint, with its copies of the embedding and the head."""
        tensors, prefix = load_file(folder / "model.safetensors"), f"model.layers.{self.index}."
        tensors[prefix + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[prefix + "shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        save_file(tensors | self._tensors(self.index), folder / "model.safetensors")

    def save(self, folder, file="nextn_layer_parameters.safetensors"):
        config, tensors = copy.deepcopy(self.target.config), self._tensors(0)
        config.update({"num_hidden_layers": 1, "architectures": ["DeepseekV3ForCausalLMNextN"]})
        config.save_pretrained(folder)
        save_file(tensors, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, file)}))


class QwenMtp(Head):
    """transformers has no class for it, so this is one of the target's layers with the published parts around it."""

    def __init__(self, target):
        super().__init__(target)
        hidden_size = target.config.hidden_size
        self.fc = nn.Linear(2 * hidden_size, hidden_size, bias=False)
        self.layers = nn.ModuleList([copy.deepcopy(target.model.layers[-1])])
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            copy.deepcopy(target.model.norm) for _ in range(3)
        )

    def randomize(self):
        for name, tensor in self.state_dict().items():
            tensor.normal_(0.0, 0.2 if "norm" in name else 0.1)
        return self.eval()

    def rotary(self, states, positions):
        return self.target.model.rotary_emb(states, positions[None].expand(3, -1, -1))

    def forward(self, tokens, states, mask, angles):
        embedded = self.pre_fc_norm_embedding(self.target.model.embed_tokens(tokens))
        joined = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(states)], dim=-1))
        return self.norm(self.layers[0](joined, attention_mask=mask, position_embeddings=angles))

    def add_to(self, folder):
        own = {f"mtp.{name}": tensor for name, tensor in self.state_dict().items()}
        save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors")


class NemotronMtp(Head):
    """The target's last two layers, attention and experts, with the published parts around them."""

    def __init__(self, target):
        super().__init__(target)
        hidden_size = target.config.hidden_size
        self.layers = first, last = copy.deepcopy(target.model.layers[-2:])
        first.eh_proj = nn.Linear(2 * hidden_size, hidden_size, bias=False)
        first.enorm, first.hnorm, last.final_layernorm = (copy.deepcopy(target.model.norm_f) for _ in range(3))

    @property
    def fc(self):
        return self.layers[0].eh_proj

    def rotary(self, states, positions):
        return None

    def forward(self, tokens, states, mask, angles):
        first, last = self.layers
        joined = torch.cat([first.enorm(self.target.model.embeddings(tokens)), first.hnorm(states)], dim=-1)
        return last.final_layernorm(last(first(first.eh_proj(joined), attention_mask=mask)))

    add_to = QwenMtp.add_to
