"""Text models for the families that transformers has only inside a multimodal model.

For these there is a `{prefix}TextModel`, and no `{prefix}ForCausalLM` that adds the output head.
"""

from functools import cache
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_outputs import CausalLMOutputWithPast


class _TextWithHead(nn.Module):
    """What a `ForCausalLM` class adds to its family's `PreTrainedModel`."""

    text_class: Any

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = self.text_class(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()  # type: ignore[operator]

    def forward(
        self, input_ids: Tensor | None = None, logits_to_keep: Tensor | int = 0, **kwargs: Any
    ) -> CausalLMOutputWithPast:
        """`logits_to_keep` is the rows that need logits, or how many of the last. 0 is all."""
        hidden = self.model(input_ids=input_ids, **kwargs).last_hidden_state
        rows = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        return CausalLMOutputWithPast(logits=self.lm_head(hidden[:, rows]))


@cache
def causal_lm_class(prefix: str, wrapper: str) -> Any:
    """Return a `{prefix}ForCausalLM` that loads the text weights of a `wrapper` checkpoint.

    `wrapper` is the `model_type` of the multimodal model.
    """
    name = f"{prefix}ForCausalLM"
    text_class = getattr(transformers, f"{prefix}TextModel")
    # The wrapper's rules give its own names, in which the text model lies one level deeper.
    unwrap = WeightRenaming(r"^model\.language_model\.", "model.")
    rules = get_checkpoint_conversion_mapping(wrapper) or []
    register_checkpoint_conversion_mapping(name, [*rules, unwrap], overwrite=True)
    attributes = {
        "__module__": __name__,
        "text_class": text_class,
        "config_class": text_class.config_class,
        "_tied_weights_keys": {"lm_head.weight": "model.embed_tokens.weight"},
    }
    return type(
        name, (_TextWithHead, getattr(transformers, f"{prefix}PreTrainedModel")), attributes
    )
