"""Checks a projector against its model, and gives its contents as transformers would have them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from warmturn.errors import ModelError
from warmturn.models.advice import unsupported
from warmturn.models.checkpoint.faults import refuse
from warmturn.models.checkpoint.tensors import Weights
from warmturn.models.gguf.architectures.common import Fields
from warmturn.models.gguf.description import Description
from warmturn.models.gguf.file import GgufModel, open_file, open_gguf
from warmturn.models.gguf.layer import Layer, Value, renamed
from warmturn.models.gguf.projectors import gemma4, qwen, siglip
from warmturn.models.gguf.projectors.common import COLOURS, ProjectorFile, ProjectorType
from warmturn.models.gguf.sources import read_floats, source_of
from warmturn.ops.weights import Weight

# By llama.cpp's names.
_TYPES = {
    "gemma3": siglip.GEMMA3,
    "gemma4uv": gemma4.GEMMA4_UNIFIED,
    "gemma4v": gemma4.GEMMA4,
    "idefics3": siglip.IDEFICS3,
    "qwen3vl_merger": qwen.QWEN3_VL,
}
# Gemma 4's files have its audio tower too.
_AUDIO_TENSORS = ("a.", "mm.a.")


def is_supported(metadata: Mapping[str, Any]) -> bool:
    """Return whether a file with this metadata is a projector of a type that can be read."""
    return _type_name(metadata) in _TYPES


class Projector:
    """A projector that fits its model. Only the two files' headers have been read."""

    def __init__(self, path: Path, model_path: Path) -> None:
        """Raise ModelError if it is not supported, or cannot belong to that GGUF model."""
        self.path = path
        self._model_path = model_path
        self._contents = open_file(path)
        self._type = _type_of(self._contents)
        file = ProjectorFile(self._contents)
        model = open_gguf(model_path)
        with self._explaining_misfits():
            text = self._description_of(model, file)
            self._settings = self._type.settings(file, text)
            # As in the multimodal config.json, and in preprocessor_config.json.
            self.config = self._settings.config | self._image_token(model)
            self.processor = self._settings.processor | _normalisation(file)
        # Keys of image state cover the config, and must cover these too.
        self.config["text_fields"] = self._settings.text
        file.ignore("projector_type")
        file.refuse_unread()
        if self._contents.metadata.get("clip.use_silu"):
            raise file.unsupported("its activation is SiLU, where its type has GELU")

    def text_config(self, own: Fields) -> Fields:
        """Return the text model's config, with what its images need and its own file lacks."""
        added = self._settings.text
        rope = own["rope_parameters"] | added.get("rope_parameters", {})
        return own | added | {"rope_parameters": rope}

    def weights(self) -> Weights:
        """Return the tower's weights by transformers' names. Only small tensors are read yet."""
        tensors: dict[str, Value] = {}
        for name, tensor in self._contents.tensors.items():
            if not name.startswith(_AUDIO_TENSORS):
                is_matrix = len(tensor.shape) == 2
                tensors[name] = Weight.of(source_of(tensor)) if is_matrix else read_floats(tensor)
        layer = Layer(0, tensors)
        try:
            self._type.restore(layer)
        except (LookupError, RuntimeError, ValueError) as error:
            raise unsupported(
                f"{self.path} lacks a tensor, or has one that does not fit its type: {error}"
            ) from error
        names = {name: renamed(name, self._settings.names) for name in layer.tensors}
        unknown = {name for name, new_name in names.items() if new_name is None}
        refuse(self.path, "not used by a projector of its type", unknown)
        return {new_name: layer.tensors[name] for name, new_name in names.items() if new_name}

    def _description_of(self, model: GgufModel, file: ProjectorFile) -> Description:
        architecture = str(model.metadata.get("general.architecture"))
        if architecture not in self._type.architectures:
            wanted = " or ".join(self._type.architectures)
            raise ValueError(f"it is for a {wanted} model, and not a {architecture} one")
        text = Description(model, architecture)
        made, taken = file.integer("projection_dim"), text.integer("embedding_length")
        if made != taken:
            raise ValueError(f"its features have {made} values, and the model's tokens {taken}")
        return text

    def _image_token(self, model: GgufModel) -> Fields:
        vocabulary = model.metadata.get("tokenizer.ggml.tokens", [])
        for token in self._type.image_tokens:
            if token in vocabulary:
                return {"image_token": token, "image_token_id": vocabulary.index(token)}
        raise ValueError(f"the model's vocabulary has no {self._type.image_tokens[0]}")

    @contextmanager
    def _explaining_misfits(self) -> Iterator[None]:
        try:
            yield
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise ModelError(
                f"the projector {self.path} does not fit {self._model_path}: {error}. "
                "Give the projector that was converted with this model"
            ) from error


def _type_name(metadata: Mapping[str, Any]) -> str:
    """A file with an audio tower too has a type for each of the two."""
    return str(metadata.get("clip.vision.projector_type", metadata.get("clip.projector_type")))


def _type_of(contents: GgufModel) -> ProjectorType:
    metadata = contents.metadata
    if metadata.get("general.architecture") != "clip":
        raise ModelError(
            f"{contents.path} is not a projector: give the file whose name has mmproj in it"
        )
    if not is_supported(metadata):
        raise ModelError(
            f"{contents.path} is a projector of the type {_type_name(metadata)!r}, which is not "
            f"supported; these are: {', '.join(_TYPES)}"
        )
    return _TYPES[_type_name(metadata)]


def _normalisation(file: ProjectorFile) -> Fields:
    mean, deviation = file.reals("image_mean", COLOURS), file.reals("image_std", COLOURS)
    if min(deviation) <= 0:
        raise file.unsupported(f"its clip.vision.image_std is {deviation}")
    return {"do_normalize": True, "image_mean": mean, "image_std": deviation}
