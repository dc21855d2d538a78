"""The fields that vLLM and llama.cpp add to a request for a conversation, in every dialect."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field

from warmturn.api.guides import Guides
from warmturn.chat.conversation import Conversation
from warmturn.errors import RequestError

# vLLM's name for the limit on reasoning, and then llama.cpp's two.
REASONING_BUDGETS = ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens")


class Extensions(Guides):
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    # -1 means no limit.
    thinking_token_budget: int = Field(-1, ge=-1, validation_alias=AliasChoices(*REASONING_BUDGETS))
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None  # true unless the final message is continued

    def template_variables(self, effort: str | None, thinks: bool | None = None) -> dict[str, Any]:
        """Return the chat template's variables, given the dialect's own settings for reasoning.

        Those get the names that templates know. `chat_template_kwargs` overrides them.
        """
        effort = self.reasoning_effort or effort
        if self.enable_thinking is not None:
            thinks = self.enable_thinking
        if effort == "none":
            thinks = False
        variables: dict[str, Any] = {}
        if effort:
            variables["reasoning_effort"] = effort
        if thinks is not None:
            variables["enable_thinking"] = thinks
        return variables | self.chat_template_kwargs

    def shape_reply(self, conversation: Conversation) -> Conversation:
        """Return the conversation with where its reply begins, and how long that may reason.

        Where these fields are absent, what the dialect has already set stays.
        """
        continues = self.continue_final_message
        if continues is None:
            continues = conversation.continue_final_message and not self.add_generation_prompt
        elif continues:
            self._check_continuation(conversation)
        budget = conversation.reasoning_budget
        if self.thinking_token_budget >= 0:
            budget = self.thinking_token_budget
        return replace(
            conversation,
            continue_final_message=continues,
            add_generation_prompt=self.add_generation_prompt is not False and not continues,
            reasoning_budget=budget,
        )

    def _check_continuation(self, conversation: Conversation) -> None:
        param = "continue_final_message"
        if self.add_generation_prompt:
            raise RequestError(f"{param} and add_generation_prompt cannot both be true", param)
        if conversation.messages[-1].role != "assistant":
            raise RequestError(f"{param} needs the last message to be the assistant's", param)
