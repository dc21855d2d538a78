"""What the types of projector share: their description, and the keys that they all have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from warmturn.models.advice import damaged
from warmturn.models.gguf.architectures.common import Fields
from warmturn.models.gguf.description import Description, Keys
from warmturn.models.gguf.file import GgufModel
from warmturn.models.gguf.layer import Layer

COLOURS = 3


class ProjectorFile(Keys):
    """A projector's keys of vision, and the shapes of its tensors."""

    def __init__(self, model: GgufModel) -> None:
        super().__init__(model, "clip.vision")

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.model.tensors:
            raise damaged(f"{self.model.path} lacks the tensor {name}")
        return self.model.tensors[name].shape

    def tower_fields(self) -> Fields:
        """Return the sizes of a tower of transformer layers, under their usual names."""
        return {
            "hidden_size": self.integer("embedding_length"),
            "intermediate_size": self.integer("feed_forward_length"),
            "num_hidden_layers": self.integer("block_count"),
            "num_attention_heads": self.integer("attention.head_count"),
            "patch_size": self.integer("patch_size"),
        }

    def norm_epsilon(self) -> float:
        return self.real("attention.layer_norm_epsilon")


@dataclass(frozen=True)
class Settings:
    """What a projector says of its model, in the terms of transformers' files."""

    config: Fields  # of the multimodal config.json
    processor: Fields  # of preprocessor_config.json
    # Maps GGUF's name of a tensor, or of a module, to its name in transformers' multimodal model.
    names: Mapping[str, str]
    # Fields of the text model's config that only images depend on, and that its own file lacks.
    text: Fields = field(default_factory=dict)


@dataclass(frozen=True)
class ProjectorType:
    # The values of `general.architecture` of the text models that it can belong to.
    architectures: tuple[str, ...]
    # The token whose places an image's features take. The first that the vocabulary has is used.
    image_tokens: tuple[str, ...]
    # Takes the projector and the text model.
    settings: Callable[[ProjectorFile, Description], Settings]
    # Undoes the converter's changes to the tensors, which it is given under their whole names.
    restore: Callable[[Layer], None]


def in_every_layer(file: ProjectorFile, start: str, names: Mapping[str, str]) -> dict[str, str]:
    """Return a table of one layer's names for all the layers. transformers' are under `start`."""
    # The count of tensors is a bound, in case the file gives an absurd number of layers.
    layers = range(min(file.integer("block_count"), len(file.model.tensors)))
    return {
        f"v.blk.{layer}.{name}": f"{start}.{layer}.{new_name}"
        for layer in layers
        for name, new_name in names.items()
    }
