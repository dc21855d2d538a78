"""The multi-token-prediction heads that some checkpoints carry, besides their text model."""

from warmturn.errors import ModelError
from warmturn.models.formats import Checkpoint
from warmturn.models.prediction_heads import qwen3_5, step
from warmturn.models.prediction_heads.head import Head, StoredHead

__all__ = ["Head", "StoredHead", "find_heads"]


def find_heads(checkpoint: Checkpoint) -> list[StoredHead]:
    """Return the heads in the order in which they run. Raise if there is none. Reads no matrix."""
    model_type = checkpoint.config.text.model_type
    heads = []
    if model_type.startswith("qwen3_5"):
        heads = qwen3_5.find_heads(checkpoint)
    elif model_type == "step3p5":
        heads = step.find_heads(checkpoint)
    if not heads:
        raise ModelError(
            f"{checkpoint.path} has no multi-token-prediction head of Qwen3.5 (mtp.* weights) or "
            "of Step (layers after the last one): use --speculate ngram"
        )
    return heads
