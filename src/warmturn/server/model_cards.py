"""What /v1/models says about the served model, in OpenAI's form and in Anthropic's."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime

from warmturn.server.dialects.base import Json


class ModelCards:
    """Owns the model's description. Anthropic's clients get their own fields beside OpenAI's."""

    def __init__(self, name: str, context_length: int, takes_images: bool = False) -> None:
        self._name = name
        created = int(time.time())
        self._openai_card: Json = {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "warmturn",
            "max_model_len": context_length,
        }
        self._anthropic_card = self._openai_card | {
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "lifecycle": "active",
            # A prompt and its reply share the context, and each has at least one token.
            "max_input_tokens": context_length - 1,
            "max_tokens": context_length - 1,
        }
        if takes_images:
            # OpenAI's card has no field for this, so clients read OpenRouter's.
            self._openai_card["architecture"] = {
                "modality": "text+image->text",
                "input_modalities": ["text", "image"],
                "output_modalities": ["text"],
            }
            self._anthropic_card["capabilities"] = {"image_input": {"supported": True}}

    def card(self, headers: Mapping[str, str]) -> Json:
        return self._anthropic_card if _is_anthropic(headers) else self._openai_card

    def listing(self, headers: Mapping[str, str]) -> Json:
        listing: Json = {"object": "list", "data": [self.card(headers)]}
        if _is_anthropic(headers):
            listing |= {"has_more": False, "first_id": self._name, "last_id": self._name}
        return listing


def _is_anthropic(headers: Mapping[str, str]) -> bool:
    return "anthropic-version" in headers or "x-api-key" in headers
