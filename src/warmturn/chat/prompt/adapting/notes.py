"""The sentences of `Conversation.adaptations`. They are fixed, so none quotes a client's text."""

MENDED_UNICODE = "Text that is not whole Unicode has U+FFFD in place of each lone surrogate."

DEVELOPER_AS_SYSTEM = "A developer message is shown as a system message."
SYSTEM_PROMPTS_JOINED = "The system messages at the start are joined into one."
SYSTEM_AS_USER = "A system message is shown as part of a user message."

MESSAGES_JOINED = "Messages in a row from one role are joined."
USER_ADDED = "A short user message is added where the template needs one."
ASSISTANT_ADDED = "A short assistant message is added where the template needs one."
EMPTY_FILLED = "An empty message is shown as a placeholder."
IMAGE_IN_TEXT = "An image is written into its message's text, where the template takes none."

CALLS_AS_TEXT = "Tool calls are written into the assistant's text."
CALLS_OF_OTHER_ROLES = "Tool calls in a message that is not the assistant's are left out."
CALLS_SEPARATED = "Parallel tool calls are shown one at a time."
TEXT_SEPARATED = "The text before a tool call is shown as a message of its own."
ARGUMENTS_WRAPPED = "Arguments that are not a JSON object are shown as one string argument."
IDS_REPLACED = "Tool calls are shown with ids in the form that the template needs."
RESULT_ADDED = "A tool call that has no result is shown with a placeholder for one."
RESULTS_SORTED = "Tool results are shown in the order of their calls."
RESULT_AS_USER = "A tool result is shown as a user message."

TOOLS_NOT_SHOWN = "The chat template does not show tools, so the model does not see them."
SCHEMA_SIMPLIFIED = "A tool's schema is shown in a simpler form that the template can render."

EFFORT_CHANGED = "The reasoning effort is changed to the nearest that the template takes."
EFFORT_UNKNOWN = "The reasoning effort is not a known level, so the template's default is used."
