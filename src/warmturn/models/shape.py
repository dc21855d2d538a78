"""What a model keeps and what it costs, read from its modules. Neither needs the weights."""

from math import inf
from typing import Any, NamedTuple

import torch

from warmturn.core.spec import DType, Part, StateClass, StateSpec
from warmturn.errors import ModelError
from warmturn.models.config import Config, read_config
from warmturn.models.files import find_config
from warmturn.models.kimi import latent_width
from warmturn.models.layers import is_experts, kv_layer, replace_mixers
from warmturn.models.mixers import Stateful
from warmturn.ops.backend import Backend


class Cost(NamedTuple):
    """A token at depth d takes about `2 * parameters + attention_flops * d` FLOPs."""

    # Those that one token uses, without the embeddings and the output head.
    parameters: int
    # Of the full attention layers. Window layers stop growing with depth, and are left out.
    attention_flops: int

    @property
    def depth_scale(self) -> float:
        """The depth at which attention has doubled a token's cost."""
        return 2 * self.parameters / self.attention_flops if self.attention_flops else inf


def read_spec(name_or_folder: str, dtype: str = "auto") -> StateSpec:
    config = read_config(find_config(name_or_folder))
    stock = _skeleton(config)
    replace_mixers(stock, config.family, Backend())
    return spec_of(stock, config, config.dtype(dtype))


def read_cost(name_or_folder: str) -> Cost:
    return cost_of(read_config(find_config(name_or_folder)))


def cost_of(config: Config) -> Cost:
    stock = _skeleton(config)
    parameters = 0
    for module in stock.base_model.modules():
        count = sum(weight.numel() for weight in module.parameters(recurse=False))
        if is_experts(module):
            parameters += count // module.num_experts * _experts_per_token(config.text)
        elif not isinstance(module, torch.nn.Embedding):
            parameters += count
    full = [module for module in _attention_layers(stock, config) if not _window(module)]
    width = sum(latent_width(each) if _is_latent(each) else each.head_dim for each in full)
    return Cost(parameters, 4 * config.text.num_attention_heads * width)


def spec_of(stock: Any, config: Config, dtype: DType) -> StateSpec:
    """`stock` has had its mixers replaced."""
    replaced = [each for each in stock.modules() if isinstance(each, Stateful)]
    parts = [part for each in replaced for part in each.parts(dtype)]
    window = 0
    for module in _attention_layers(stock, config):
        if _is_latent(module) or kv_layer(module) != module.layer_idx:
            continue
        window = _window(module) or window
        kind = StateClass.WINDOW if _window(module) else StateClass.FULL
        shape = (config.text.num_attention_heads // module.num_key_value_groups, module.head_dim)
        parts += [Part(module.layer_idx, name, kind, shape, dtype) for name in ("k", "v")]
    return StateSpec(tuple(sorted(parts, key=lambda part: part.layer)), window)


def _skeleton(config: Config) -> Any:
    try:
        with torch.device("meta"):
            return config.stock_class(config.text)
    except Exception as error:  # modelling code raises what it likes on sizes that do not fit
        raise ModelError(f"the config does not describe a valid model: {error}") from error


def _attention_layers(stock: Any, config: Config) -> list[Any]:
    name = config.family.prefix + config.family.attention
    return [module for module in stock.modules() if type(module).__name__ == name]


def _experts_per_token(text: Any) -> int:
    return int(getattr(text, "top_k_experts", None) or text.num_experts_per_tok)


def _is_latent(attention: Any) -> bool:
    return hasattr(attention, "kv_lora_rank")


def _window(attention: Any) -> int:
    return getattr(attention, "sliding_window", None) or 0
