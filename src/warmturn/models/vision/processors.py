"""What each family does with an image: its placeholder, its pixels, and the call of its tower.

A placeholder is worked out from an image's size alone, so that a hit needs no pixels. Of
transformers' processors it uses those built on Pillow, which need no torchvision.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from warmturn.core.images import Placeholder
from warmturn.core.layout import ceil_div
from warmturn.errors import ModelError

Inputs = Mapping[str, Tensor]


class Processor(ABC):
    """Owns transformers' image processor, with one checkpoint's settings."""

    marker: ClassVar[str]  # what the chat template writes for an image
    # Where transformers has the processor: its folder under `models`, and its class.
    _folder: ClassVar[str]
    _class_name: ClassVar[str]

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        """`config` is transformers' config of the whole multimodal model."""
        self._config = config
        self._vision = config.vision_config
        self._module = self._import()
        self._processor = getattr(self._module, self._class_name)(**settings)
        if not self._processor.do_resize:
            raise ModelError("an image processor without do_resize is not supported")

    @classmethod
    def setting_names(cls) -> set[str]:
        return set(getattr(cls._import(), cls._class_name).valid_kwargs.__annotations__)

    @classmethod
    def _import(cls) -> Any:
        folder = cls._folder
        return import_module(f"transformers.models.{folder}.image_processing_pil_{folder}")

    @property
    def settings(self) -> dict[str, Any]:
        """All of its settings, with the defaults."""
        return dict(self._processor.to_dict())

    @property
    def longest_whole_run(self) -> int:
        """The most features that attend to each other in both directions, or 0 if none do."""
        return 0

    @property
    @abstractmethod
    def most_patches(self) -> int:
        """The most patches that the tower reads in one call."""

    @abstractmethod
    def placeholder(self, width: int, height: int) -> Placeholder:
        """Return the placeholder for a size, or raise ValueError if the processor refuses it."""

    def preprocess(self, pixels: PIL.Image.Image) -> Inputs:
        return dict(self._processor(images=pixels, return_tensors="pt"))

    @abstractmethod
    def encode(self, model: Any, inputs: Inputs) -> Tensor:
        """Return [features, width], from the multimodal model without its text model."""


class Qwen(Processor):
    """Qwen3-VL and Qwen3.5: any number of patches, merged in squares, with positions in a grid."""

    marker = "<|image_pad|>"
    _folder = "qwen2_vl"
    _class_name = "Qwen2VLImageProcessorPil"

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(config, settings)
        _require_equal("patch_size", self._processor.patch_size, self._vision.patch_size)
        _require_equal("merge_size", self._processor.merge_size, self._vision.spatial_merge_size)

    @property
    def most_patches(self) -> int:
        return int(self._processor.size.longest_edge // self._processor.patch_size**2)

    def placeholder(self, width: int, height: int) -> Placeholder:
        side = self._processor.patch_size * self._processor.merge_size
        size = self._processor.size  # these two "edges" are numbers of pixels
        height, width = self._module.smart_resize(
            height, width, side, size.shortest_edge, size.longest_edge
        )
        rows, columns = height // side, width // side
        return Placeholder(self.marker * (rows * columns), rows * columns, (rows, columns))

    def encode(self, model: Any, inputs: Inputs) -> Tensor:
        output = model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
        levels = [output.pooler_output, *getattr(output, "deepstack_features", ())]
        return torch.cat([by_image[0] for by_image in levels], 1)


class Gemma3(Processor):
    """Every image is squeezed into one square."""

    marker = "<start_of_image>"
    _folder = "gemma3"
    _class_name = "Gemma3ImageProcessorPil"

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(config, settings)
        if self._processor.do_pan_and_scan:
            raise ModelError("an image processor with do_pan_and_scan is not supported")
        size = self._processor.size
        _require_equal("size", (size.width, size.height), (self._vision.image_size,) * 2)

    @property
    def longest_whole_run(self) -> int:
        return int(self._config.mm_tokens_per_image)

    @property
    def most_patches(self) -> int:
        return int(self._vision.image_size // self._vision.patch_size) ** 2

    def placeholder(self, width: int, height: int) -> Placeholder:
        count = self._config.mm_tokens_per_image
        # A GGUF file's vocabulary may lack the usual token, and its projector then names another.
        tokens = getattr(self._config, "image_token", "<image_soft_token>") * count
        return Placeholder(f"\n\n{self.marker}{tokens}<end_of_image>\n\n", count)

    def encode(self, model: Any, inputs: Inputs) -> Tensor:
        features: Tensor = model.get_image_features(inputs["pixel_values"]).pooler_output[0]
        return features


class Gemma4(Processor):
    """An image keeps its shape, and is scaled to fill a fixed number of patches."""

    marker = "<|image|>"
    _folder = "gemma4"
    _class_name = "Gemma4ImageProcessorPil"

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(config, settings)
        for name in ("patch_size", "pooling_kernel_size"):
            _require_equal(name, getattr(self._processor, name), getattr(self._vision, name))

    @property
    def longest_whole_run(self) -> int:
        is_bidirectional = self._config.text_config.use_bidirectional_attention == "vision"
        return self._processor.max_soft_tokens if is_bidirectional else 0

    @property
    def most_patches(self) -> int:
        return int(self._processor.max_soft_tokens * self._processor.pooling_kernel_size**2)

    def placeholder(self, width: int, height: int) -> Placeholder:
        patch, pooled = self._processor.patch_size, self._processor.pooling_kernel_size
        height, width = self._module.get_aspect_ratio_preserving_size(
            height, width, patch, self.most_patches, pooled
        )
        count = height * width // (patch * pooled) ** 2
        return Placeholder(f"<|image>{self.marker * count}<image|>", count)

    def encode(self, model: Any, inputs: Inputs) -> Tensor:
        output = model.get_image_features(inputs["pixel_values"], inputs["image_position_ids"])
        features: Tensor = output.pooler_output[0]
        return features


class Gemma4Unified(Gemma4):
    """It has no tower, and projects each square of patches directly.

    Its own processor needs torchvision. Gemma 4's gives the same layout if a square is one patch.
    """

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(config, settings)
        processor = self._processor
        processor.patch_size *= processor.pooling_kernel_size
        processor.pooling_kernel_size = 1
        # Within an image this family's window does not apply, but only one window of KV is kept.
        if self.longest_whole_run > config.text_config.sliding_window:
            raise ModelError(
                f"max_soft_tokens ({processor.max_soft_tokens}) above the sliding window "
                f"({config.text_config.sliding_window}) is not supported"
            )


class Idefics3(Processor):
    """SmolVLM: an image is cut into square tiles, and one more tile shows the whole of it."""

    marker = "<image>"
    _folder = "idefics3"
    _class_name = "Idefics3ImageProcessorPil"
    _BORDER = "<fake_token_around_image>"

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(config, settings)
        self._side = self._processor.max_image_size["longest_edge"]
        _require_equal("max_image_size", self._side, self._vision.image_size)

    @property
    def most_patches(self) -> int:
        return int(self._side // self._vision.patch_size) ** 2

    def placeholder(self, width: int, height: int) -> Placeholder:
        count = self.most_patches // self._config.scale_factor**2
        tile = self.marker * count
        whole = f"{self._BORDER}<global-img>{tile}{self._BORDER}"
        rows, columns = self._tiles(width, height)
        if rows * columns == 1:
            return Placeholder(whole, count)
        text = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += f"{self._BORDER}<row_{row}_col_{column}>{tile}"
            text += "\n"
        return Placeholder(f"{text}\n{whole}", count * (rows * columns + 1))

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """Return the rows and columns. `get_number_of_image_patches` is wrong for some sizes."""
        if not self._processor.do_image_splitting:
            return 1, 1
        shape_only = np.broadcast_to(0, (3, height, width))
        longest = self._processor.size.longest_edge
        height, width = self._module.get_resize_output_image_size(shape_only, longest)
        # The longer side grows to whole tiles, the other in proportion, and then it is rounded up.
        aspect = width / height
        if width >= height:
            columns = ceil_div(width, self._side)
            rows = ceil_div(int(columns * self._side / aspect), self._side)
        else:
            rows = ceil_div(height, self._side)
            columns = ceil_div(int(rows * self._side * aspect), self._side)
        return rows, columns

    def encode(self, model: Any, inputs: Inputs) -> Tensor:
        # One tile at a time takes little memory, and a screenshot's blank tiles are all the same.
        encoded: list[tuple[Tensor, Tensor]] = []
        for tile in inputs["pixel_values"][0]:
            features = next((known for other, known in encoded if other.equal(tile)), None)
            if features is None:
                features = model.connector(model.vision_model(tile[None]).last_hidden_state)[0]
            encoded.append((tile, features))
        return torch.cat([features for _, features in encoded])


class SmolVlm(Idefics3):
    _folder = "smolvlm"
    _class_name = "SmolVLMImageProcessorPil"


# By the `model_type` of a multimodal config.json.
PROCESSORS: dict[str, type[Processor]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "idefics3": Idefics3,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "qwen3_vl": Qwen,
    "qwen3_vl_moe": Qwen,
    "qwen4_exp": Qwen,
    "smolvlm": SmolVlm,
}


def _require_equal(name: str, given: object, needed: object) -> None:
    if given != needed:
        raise ModelError(f"the image processor's {name} is {given}, but the tower needs {needed}")
