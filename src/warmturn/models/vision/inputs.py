"""Puts images' features and positions into the text model's forward pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmturn.core.step import ImageRun
from warmturn.ops.batch import Batch

_AXES = 3  # of Qwen's rotary positions: time, row and column


class ImageInputs:
    """The features of one batch that has images, on the device."""

    def __init__(self, batch: Batch, width: int, dtype: torch.dtype) -> None:
        """`width` and `dtype` are those of the text model's hidden states."""
        self._batch = batch
        placed = [(row - span.start, run) for row, span in batch for run in span.images]
        self._rows = batch.indices(
            np.concatenate([offset + np.arange(run.start, run.end) for offset, run in placed])
        )
        features = torch.from_numpy(np.concatenate([run.features for _, run in placed]))
        self._embeddings, *self._deep_stack = features.to(batch.device).view(dtype).split(width, 1)
        self.are_bidirectional = any(run.is_bidirectional for _, run in placed)
        self._has_grids = any(run.grid for _, run in placed)

    def embed(self, network: Any) -> Tensor:
        """Return the embeddings of the batch's tokens, with the features in their places."""
        embedded: Tensor = network.get_input_embeddings()(self._batch.tokens)
        return embedded.index_copy(0, self._rows, self._embeddings.to(embedded.dtype))

    def positions(self) -> Tensor:
        """Return the rotary positions: [axes, tokens] if the images have grids, else [tokens]."""
        if not self._has_grids:
            return self._batch.rotary_positions
        by_span = []
        for span in self._batch.spans:
            positions = np.tile(np.arange(span.start, span.end) + span.rotary_shift, (_AXES, 1))
            for run in span.images:
                _place_grid(positions[:, run.start - span.start :], run)
            by_span.append(positions)
        return self._batch.indices(np.concatenate(by_span, 1))

    def deep_stack(self) -> Tensor | None:
        """Return what to add after each of the first layers, as [layers, tokens, width], if any."""
        if not self._deep_stack:
            return None
        levels = torch.stack(self._deep_stack).float()
        added = levels.new_zeros(len(levels), len(self._batch.tokens), levels.shape[2])
        return added.index_copy_(1, self._rows, levels)

    def arguments(self, network: Any) -> dict[str, Any]:
        """Return the inputs of transformers' text model, as its multimodal wrapper makes them."""
        tokens = self._batch.tokens
        arguments: dict[str, Any] = {
            "inputs_embeds": self.embed(network)[None],
            "position_ids": self.positions().unsqueeze(-2),
        }
        if self._deep_stack:
            is_image = torch.zeros_like(tokens, dtype=torch.bool).index_fill_(0, self._rows, True)
            arguments["visual_pos_masks"] = is_image[None]
            arguments["deepstack_visual_embeds"] = self._deep_stack
        if getattr(network.base_model, "hidden_size_per_layer_input", 0):
            # Gemma 4 looks up each layer's own input by token, and takes an image's as padding.
            padded = tokens.index_fill(0, self._rows, network.config.pad_token_id)
            arguments["per_layer_inputs"] = network.base_model.get_per_layer_inputs(padded[None])
        if getattr(network.config, "ple_layer_ids", None):
            arguments["ple_input_ids"] = tokens[None]  # for qwen4_exp's n-grams
        return arguments


def by_frequency(positions: Tensor, network: Any) -> Tensor:
    """Return [tokens, frequencies]: the position on the axis that each rotary frequency follows."""
    rotary = network.base_model.rotary_emb
    count = len(rotary.inv_freq)
    table = positions.float()[..., None].expand(*positions.shape, count).contiguous()
    if positions.ndim == 1:
        return table
    # This method picks each frequency's axis, and returns the row twice over.
    picked: Tensor = rotary.recomposition_frequencies(table)
    return picked[:, :count].contiguous()


def _place_grid(positions: np.ndarray, run: ImageRun) -> None:
    """Change the positions [axes, tokens] from a run's start on, which count it as text so far.

    On the three axes a feature is at the image's start, and that plus its row, and plus its column.
    The text after the image goes on from the highest of all those.
    """
    assert run.grid is not None
    rows, columns = run.grid
    count = len(run.features)
    start = positions[0, 0] - run.first
    row, column = np.divmod(run.first + np.arange(count), columns)
    positions[:, :count] = start + np.stack([np.zeros_like(row), row, column])
    positions[:, count:] += max(rows, columns) - rows * columns
