"""The common errors about a checkpoint, each of which ends by saying what to do next."""

from warmturn.errors import ModelError


def damaged(problem: str) -> ModelError:
    return ModelError(f"{problem}. Download the model again, or use another checkpoint of it")


def unreadable(problem: str) -> ModelError:
    return ModelError(f"{problem}. Correct the file or its permissions, or download it again")


def unsupported(problem: str) -> ModelError:
    return ModelError(f"{problem}. Use another model or checkpoint: see docs/models.md")
