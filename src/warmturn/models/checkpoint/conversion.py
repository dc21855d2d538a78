"""Turns a checkpoint's tensors into the parameters of transformers' model, without reading them.

transformers has a table of rules for each family, which rename tensors, join experts into stacks
and split fused matrices. Its own code for the last two needs whole tensors, so this redoes them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    get_model_conversion_mapping,
)
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Split,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from warmturn.models.advice import unsupported
from warmturn.models.checkpoint.stacks import stack, transposed_source
from warmturn.models.checkpoint.tensors import Weights
from warmturn.ops.weights import Weight

Value = Weight | Tensor


@dataclass(frozen=True, eq=False)
class Candidate:
    """What a checkpoint offers for one parameter."""

    key: str  # the parameter's name, which the model may not have
    names: list[str]  # of the checkpoint's tensors that it is made from
    value: Value | None  # None if those tensors do not fit together


def convert(
    weights: Weights, hf_model: Any, renames: Mapping[str, str], other_layout: str | None = None
) -> Iterator[Candidate]:
    """Yield candidates that together use every tensor.

    `renames` come before transformers' own rules, and those of the model type `other_layout` after.
    """
    rules = get_model_conversion_mapping(hf_model, dict(renames) or None)
    if other_layout:
        rules += get_checkpoint_conversion_mapping(other_layout)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    state = hf_model.state_dict()
    prefix = hf_model.base_model_prefix

    # For each parameter that a converter makes, the tensors that match each of its patterns.
    pieces: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(weights, key=dot_natural_key):
        key, pattern = rename_source_key(name, renamings, converters, prefix, state)
        if key not in state and name in state:
            yield Candidate(name, [name], weights[name])
        elif pattern is None or key not in state:
            yield Candidate(key, [name], weights[name])
        else:
            pieces[key][pattern].append(name)
    for key, matches in pieces.items():
        rule = by_pattern[next(iter(matches))]
        yield from _apply(rule, key, [matches[p] for p in rule.source_patterns], weights, state)


def _apply(
    rule: WeightConverter,
    key: str,
    groups: Sequence[list[str]],
    weights: Weights,
    state: Mapping[str, Tensor],
) -> Iterator[Candidate]:
    """Apply a converter. `groups` has the names that match each of its source patterns."""
    names = [name for group in groups for name in group]
    steps = [(type(operation), vars(operation).get("dim")) for operation in rule.operations]
    if steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
        yield Candidate(key, names, _stack_experts(key, groups, weights, len(state[key])))
    elif steps == [(Concatenate, 1)]:
        yield Candidate(key, names, _join_stacks(groups, weights))
    elif steps == [(Concatenate, 0)] and "shard_*" in rule.source_patterns[0]:
        yield Candidate(key, names, _join_shards(names, weights))
    elif steps == [(Concatenate, 0)]:
        is_whole = all(len(group) == 1 for group in groups)
        joined = _concatenate([weights[name] for name in names]) if is_whole else None
        yield Candidate(key, names, joined)
    elif steps == [(Transpose, None)] and _swaps_last_two_if_needed(rule.operations[0]):
        for name in names:
            yield Candidate(key, [name], _with_shape(weights[name], tuple(state[key].shape)))
    elif steps == [(Split, 0)]:
        keys = [key.replace(rule.target_patterns[0], target) for target in rule.target_patterns]
        sizes = [len(state[key]) for key in keys]
        for name in names:
            for key, value in zip(keys, _split(weights[name], sizes), strict=True):
                yield Candidate(key, [name], value)
    else:
        raise unsupported(f"transformers converts {names[0]} in a way that is not supported")


def _stack_experts(
    key: str, groups: Sequence[list[str]], weights: Weights, count: int
) -> Weight | None:
    """Return the stacks of the groups' experts, with their outputs end to end."""
    stacks = []
    for group in groups:
        numbers = [name.rpartition("experts.")[2].partition(".")[0] for name in group]
        shapes = {tuple(weights[name].shape) for name in group}
        if numbers != [str(expert) for expert in range(count)] or len(shapes) > 1:
            return None
        if len(shapes.pop()) != 2:
            return None
        stacks.append(stack([Weight.of(weights[name]) for name in group], key))
    if len({weight.shape for weight in stacks}) > 1:
        return None
    return Weight.concatenate(stacks)


def _join_stacks(groups: Sequence[list[str]], weights: Weights) -> Weight | None:
    """Return stacks that are stored whole, such as gates and ups, with their outputs end to end."""
    if any(len(group) != 1 for group in groups):
        return None
    stacks = [weights[name] for (name,) in groups]
    if len({tuple(value.shape) for value in stacks}) > 1 or len(stacks[0].shape) != 3:
        return None
    return Weight.concatenate([Weight.of(value) for value in stacks])


def _join_shards(names: Sequence[str], weights: Weights) -> Weight | None:
    """Return a table that is stored as numbered runs of its rows. It is too large to read here."""
    numbers = [name.rpartition("shard_")[2].partition(".")[0] for name in names]
    shards = [weights[name] for name in names]
    if numbers != [str(number) for number in range(len(names))]:
        return None
    if len({tuple(shard.shape[1:]) for shard in shards}) > 1 or len(shards[0].shape) != 2:
        return None
    return Weight.concatenate([Weight.of(shard) for shard in shards])


def _swaps_last_two_if_needed(transpose: Any) -> bool:
    return bool(transpose.check_dims) and (transpose.dim0, transpose.dim1) == (1, 2)


def _with_shape(value: Value, shape: tuple[int, ...]) -> Value:
    """Return a stack of experts with its inputs last. Qwen3-VL's are published the other way."""
    if tuple(value.shape) == shape or len(value.shape) != 3:
        return value
    source, *others = Weight.of(value).sources
    is_float = isinstance(source.format, torch.dtype)
    return transposed_source(source) if is_float and not others else value


def _concatenate(values: Sequence[Value]) -> Tensor | None:
    """Join small tensors, such as the convolutions of queries, keys and values."""
    if len({tuple(value.shape[1:]) for value in values}) > 1 or not all(v.shape for v in values):
        return None
    return torch.cat([as_tensor(value) for value in values])


def _split(value: Value, sizes: list[int]) -> Sequence[Value | None]:
    if tuple(value.shape[:1]) != (sum(sizes),):
        return [None] * len(sizes)
    if isinstance(value, Weight) and len(value.shape) == 2:
        return [value.take(rows) for rows in torch.arange(sum(sizes)).split(sizes)]
    return list(as_tensor(value).split(sizes))


def as_tensor(value: Value, dtype: torch.dtype = torch.float32) -> Tensor:
    """Read a value whole, and dequantise it if need be."""
    return value.floats(dtype) if isinstance(value, Weight) else value.to(dtype)
