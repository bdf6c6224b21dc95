"""Decoding many captions from one copy of each crop's prompt, with transformers' own language model.

A crop has one key-value cache: its prompt, then every token of all its captions, as a tree. The model sees a
flat batch of single tokens, and `tree_attention` lets each of them attend to its own ancestors in that tree.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ovd_corpus.compiling import Compiler
from ovd_corpus.fast_paths import CUDA_GRAPHS, TRITON_KERNELS
from ovd_corpus.hardware import compile_obstacle
from ovd_pipeline.captioning.cuda_graphs import GraphCache
from ovd_pipeline.captioning.tree_attention import (
    ATTENTION,
    FUSED,
    Grid,
    Spans,
    in_spans,
    on_a_grid,
    places_among,
    prove_kernel,
    spans_of,
)


class Branch(NamedTuple):
    """Another ending of a crop's prompt."""

    crop: int
    replaces: int  # how many of the prompt's last tokens
    tokens: list[int]


class SharedPromptDecoder:
    """A `Decoding` over a causal language model (Llama, Qwen2, GPT-2), reused from batch to batch."""

    has_kernel = False
    graphs: GraphCache | None = None

    def __init__(self, model: Any, head: nn.Module, attend: Callable[..., torch.Tensor] = FUSED) -> None:
        self.model = model
        self.head = head
        model.config._attn_implementation = ATTENTION
        self.attentions = [
            module for module in model.modules() if type(module).__name__.endswith("Attention")
        ]
        for attention in self.attentions:
            attention.attend = attend
        self.key_heads = getattr(model.config, "num_key_value_heads", model.config.num_attention_heads)
        self.groups = model.config.num_attention_heads // self.key_heads
        self.crops = self.capacity = 0
        self.visible = torch.empty(0)  # [rows, columns]: which of its crop's cache each row attends to

    def speed_up(self, compiler: Compiler, wants_triton: bool, wants_graphs: bool) -> None:
        """On a GPU. With the kernel, a step's shape is only its number of rows, so a few graphs serve all."""
        paths = compiler.paths
        compiler.layers(next(child for child in self.model.children() if isinstance(child, nn.ModuleList)))
        if paths.allow(TRITON_KERNELS, wants_triton, compile_obstacle(self.model.device)):
            like = self.model.get_input_embeddings().weight
            size = self.attentions[0].head_dim
            self.has_kernel = prove_kernel(paths, like, self.key_heads, self.groups, size)
        if paths.allow(CUDA_GRAPHS, wants_graphs, None if self.has_kernel else "they need the Triton kernel"):
            self.graphs = GraphCache(paths, self._padded_step)

    def start(
        self, prompts: Sequence[torch.Tensor], rows: int, steps: int, positions: torch.Tensor | None = None
    ) -> "SharedPromptDecoder":
        """Read each crop's prompt, given as embeddings [tokens, width]. Nothing is padded.

        `positions`, [axes, all the tokens], is for models that do not just count them.
        """
        self.lengths, self.max_lanes = np.array([len(prompt) for prompt in prompts]), rows
        self._reserve(len(prompts), int(self.lengths.max()) + rows * steps)
        owners = np.repeat(np.arange(len(prompts)), self.lengths)
        columns = places_among(owners)
        own_columns = self._tensor(columns)
        causal = torch.arange(self.lengths.max(), device=self.model.device) <= own_columns[:, None]
        positions = own_columns if positions is None else positions
        last = self._tensor(self.lengths.cumsum() - 1)
        states = self._forward(torch.cat(list(prompts)), positions, *self._lay_out(owners, columns, causal))
        self.first_logits = self.head(states[last])
        self.next_positions = positions.view(-1, len(owners))[0, last].cpu().numpy() + 1
        return self

    def read_branches(self, branches: Sequence[Branch]) -> torch.Tensor:
        """The logits after each. They are sorted by crop, and borrow the captions' room until `restart`."""
        sizes = np.array([len(branch.tokens) for branch in branches])
        numbers = np.repeat(np.arange(len(branches)), sizes)
        owners = np.array([branch.crop for branch in branches])[numbers]
        replaced = np.array([branch.replaces for branch in branches])[numbers]
        lanes, depths = places_among(owners), places_among(numbers)
        columns = self.lengths[owners] + lanes
        self._widen(int(columns.max()) + 1)
        every_column = np.arange(columns.max() + 1)
        is_shared = every_column < (self.lengths[owners] - replaced)[:, None]
        is_own = (every_column >= (columns - depths)[:, None]) & (every_column <= columns[:, None])
        positions = self.next_positions[owners] - replaced + depths
        tokens = self._tensor(np.concatenate([branch.tokens for branch in branches]))
        embeddings = self.model.get_input_embeddings()(tokens)
        layout, mask = self._lay_out(owners, columns, self._tensor(is_shared | is_own))
        states = self._forward(embeddings, self._tensor(positions), layout, mask)
        return self.head(states[self._tensor(sizes.cumsum() - 1)])

    def restart(self) -> torch.Tensor:
        self.owners, self.used, self.depth = np.arange(len(self.lengths)), self.lengths.copy(), 0
        prompt = np.arange(self.capacity) < self.lengths[:, None]
        self.visible[: len(prompt)] = self._tensor(prompt)
        return self.first_logits

    def step(self, parents: np.ndarray, tokens: np.ndarray) -> torch.Tensor:
        owners = self.owners = self.owners[parents]
        count = len(owners)
        columns = self.used[owners] + places_among(owners)
        positions = self.next_positions[owners] + self.depth
        self.used += np.bincount(owners, minlength=len(self.used))
        self.depth += 1
        size = min(len(self.visible), _row_bucket(count)) if self.graphs else count
        table = np.zeros((5, size), np.int64)
        table[1] = self.capacity - 1  # padding rows write to a column that no real row uses
        table[:, :count] = parents, columns, owners, tokens, positions
        rows = self._tensor(table)
        self.visible[:size] = self.visible[rows[0]].scatter_(1, rows[1, :, None], True)
        if self.graphs:
            states = self.graphs.run(rows, self._tensor(spans_of(owners, columns, self.crops)))
            return self.head(states[:count])
        layout, mask = self._lay_out(owners, columns, self.visible[:count, : columns.max() + 1])
        return self.head(self._forward(self.model.get_input_embeddings()(rows[3]), rows[4], layout, mask))

    def _padded_step(self, rows: torch.Tensor, spans: torch.Tensor) -> torch.Tensor:
        _, columns, owners, tokens, positions = rows.unbind()
        embeddings = self.model.get_input_embeddings()(tokens)
        mask = self.visible[: len(owners), None, None]
        return self._forward(embeddings, positions, Spans(owners, columns, spans), mask)

    def _lay_out(
        self, owners: np.ndarray, columns: np.ndarray, visible: torch.Tensor
    ) -> tuple[Grid | Spans, torch.Tensor]:
        if self.has_kernel:
            return in_spans(owners, columns, visible)
        return on_a_grid(owners, columns, visible, self.groups, self.attentions[0].tree_keys.dtype)

    def _forward(
        self, embeddings: torch.Tensor, positions: torch.Tensor, layout: Grid | Spans, mask: torch.Tensor
    ) -> torch.Tensor:
        output = self.model(
            inputs_embeds=embeddings[:, None],
            position_ids=positions[..., None],
            attention_mask=mask,
            use_cache=False,
            layout=layout,
        )
        return output.last_hidden_state[:, 0]

    def _reserve(self, crops: int, columns: int) -> None:
        """The caches are kept while they fit, since captured graphs hold their addresses."""
        if (
            crops <= self.crops
            and columns < self.capacity
            and self.crops * self.max_lanes <= len(self.visible)
        ):
            return
        crops = max(crops, self.crops)
        self.release()  # first, so that old and new are never held together
        capacity = _round_up(columns + 16, 64)
        like = self.model.get_input_embeddings().weight
        for attention in self.attentions:
            shape = crops, self.key_heads, capacity, attention.head_dim
            attention.tree_keys, attention.tree_values = like.new_zeros(shape), like.new_zeros(shape)
        self.visible = like.new_zeros((crops * self.max_lanes, capacity), dtype=torch.bool)
        self.crops = crops
        self.capacity = capacity

    def _widen(self, columns: int) -> None:
        """Make room for this many columns, keeping what the caches hold."""
        if columns < self.capacity:
            return
        more = _round_up(columns + 16, 64) - self.capacity
        self._forget_graphs()
        for attention in self.attentions:
            attention.tree_keys = nn.functional.pad(attention.tree_keys, (0, 0, 0, more))
            attention.tree_values = nn.functional.pad(attention.tree_values, (0, 0, 0, more))
        self.visible = nn.functional.pad(self.visible, (0, more))
        self.capacity += more

    def release(self) -> None:
        self._forget_graphs()
        self.crops = 0
        for attention in self.attentions:
            attention.tree_keys = attention.tree_values = None

    def _forget_graphs(self) -> None:
        if self.graphs:
            self.graphs.clear()

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.model.device)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _row_bucket(rows: int) -> int:
    """64, 128, 192, 256, 384, 512, 768, ...: few shapes, with at most a third of a large one wasted."""
    return _round_up(rows, max(64, 1 << max(0, (rows - 1).bit_length() - 2)))
