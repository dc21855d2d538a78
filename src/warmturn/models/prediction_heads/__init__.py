"""The multi-token-prediction heads that some checkpoints carry, besides their text model."""

from warmturn.errors import ModelError
from warmturn.models.formats import Checkpoint
from warmturn.models.prediction_heads import qwen3_5, step
from warmturn.models.prediction_heads.head import Head, StoredHead

__all__ = ["Head", "StoredHead", "find_heads"]


def find_heads(checkpoint: Checkpoint) -> list[StoredHead]:
    """Return the heads in the order in which they run. Raise if there is none. Reads no matrix."""
    model_type = checkpoint.config.text.model_type
    if model_type.startswith("qwen3_5"):
        heads = qwen3_5.find_heads(checkpoint)
        reason = "it has no mtp.* weights"
    elif model_type == "step3p5":
        heads = step.find_heads(checkpoint)
        reason = "it has no layers after the model's last one"
    else:
        heads = []
        reason = f"only Qwen3.5's and Step's are supported, and this is a {model_type} model"
    if not heads:
        raise ModelError(
            f"{checkpoint.path} has no multi-token-prediction head to draft with, since {reason}: "
            "use --speculate ngram"
        )
    return heads
