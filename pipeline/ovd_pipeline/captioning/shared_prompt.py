"""Decoding many captions from one copy of each crop's prompt, with transformers' own language model.

A crop has one key-value cache: its prompt, then every token of all its captions, as a tree. The model sees a
flat batch of single tokens, and an attention function registered with transformers lets each of them attend
to its own ancestors in that tree.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import AttentionInterface

from ovd_corpus.hardware import can_compile
from ovd_pipeline.captioning.cuda_graphs import GraphCache

ATTENTION = "ovdkit_shared_prompt"
FUSED = nn.functional.scaled_dot_product_attention


class Layout(NamedTuple):
    """Where each row of the flat batch sits."""

    owners: torch.Tensor  # [rows]: its crop
    lanes: torch.Tensor  # [rows]: its place among that crop's rows
    columns: torch.Tensor  # [rows]: where its key and value go in the crop's cache
    grid: torch.Tensor  # [crops, lanes]: the row in each place; any row where the place is empty
    live: torch.Tensor | None = None  # the crops that the grid has, if not all from the first


class Branch(NamedTuple):
    """Another ending of a crop's prompt."""

    crop: int
    replaces: int  # how many of the prompt's last tokens
    tokens: list[int]


def tree_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    *,
    scaling: float,
    layout: Layout,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [rows, heads, 1, size] and gives [rows, 1, heads, size], as transformers expects."""
    (crops, lanes), length = layout.grid.shape, mask.shape[-1]
    _rows, key_heads, _one, size = key.shape
    module.tree_keys[layout.owners, :, layout.columns] = key[:, :, 0]
    module.tree_values[layout.owners, :, layout.columns] = value[:, :, 0]
    # Query heads that share a key head become extra queries, so that keys are never repeated.
    queries = query[layout.grid].view(crops, lanes, key_heads, -1, size).transpose(1, 2).flatten(2, 3)
    live = slice(crops) if layout.live is None else layout.live
    places = layout.owners if layout.live is None else torch.searchsorted(layout.live, layout.owners)
    keys, values = module.tree_keys[live, :, :length], module.tree_values[live, :, :length]
    mixed = module.attend(queries, keys, values, mask, scale=scaling)
    return mixed.unflatten(2, (lanes, -1))[places, :, layout.lanes].flatten(1, 2)[:, None], None


AttentionInterface.register(ATTENTION, tree_attention)


class SharedPromptDecoder:
    """A `Decoding` over a causal language model (Llama, Qwen2, GPT-2), reused from batch to batch.

    On a GPU its layers are compiled, and steps are padded to a few shapes, each captured as a CUDA graph.
    """

    def __init__(self, model: Any, head: nn.Module, attend: Callable[..., torch.Tensor] = FUSED) -> None:
        self.model, self.head, self.static = model, head, model.device.type == "cuda"
        model.config._attn_implementation = ATTENTION
        self.attentions = [
            module for module in model.modules() if type(module).__name__.endswith("Attention")
        ]
        for attention in self.attentions:
            attention.attend = attend
        self.key_heads = getattr(model.config, "num_key_value_heads", model.config.num_attention_heads)
        self.groups = model.config.num_attention_heads // self.key_heads
        self.crops = self.capacity = 0
        self.graphs = GraphCache()
        self.visible = torch.empty(0)  # [rows, columns]: which of its crop's cache each row attends to
        if can_compile(model.device):
            self.compile()

    def start(
        self, prompts: Sequence[torch.Tensor], rows: int, steps: int, positions: torch.Tensor | None = None
    ) -> "SharedPromptDecoder":
        """Read each crop's prompt, given as embeddings [tokens, width]. Nothing is padded.

        `positions`, [axes, all the tokens], is for models that do not just count them.
        """
        self.lengths, self.max_lanes = np.array([len(prompt) for prompt in prompts]), rows
        self._reserve(len(prompts), int(self.lengths.max()) + rows * steps)
        owners = np.repeat(np.arange(len(prompts)), self.lengths)
        lanes, longest = _places(owners), int(self.lengths.max())
        layout = Layout(
            *map(self._tensor, (owners, lanes, lanes, _grid(owners, lanes, len(prompts), longest)))
        )
        causal = torch.ones(1, longest, longest, dtype=torch.bool, device=self.model.device).tril()
        positions, last = (
            layout.lanes if positions is None else positions,
            self._tensor(self.lengths.cumsum() - 1),
        )
        states = self._forward(torch.cat(list(prompts)), positions, layout, causal)
        self.first_logits = self.head(states[last])
        self.next_positions = positions.view(-1, len(owners))[0, last].cpu().numpy() + 1
        return self

    def read_branches(self, branches: Sequence[Branch]) -> torch.Tensor:
        """The logits after each. They are sorted by crop, and borrow the captions' room until `restart`."""
        sizes = np.array([len(branch.tokens) for branch in branches])
        numbers = np.repeat(np.arange(len(branches)), sizes)
        owners = np.array([branch.crop for branch in branches])[numbers]
        replaced = np.array([branch.replaces for branch in branches])[numbers]
        lanes, depths = _places(owners), _places(numbers)
        columns = self.lengths[owners] + lanes
        self._widen(int(columns.max()) + 1)
        every_column = np.arange(columns.max() + 1)
        is_shared = every_column < (self.lengths[owners] - replaced)[:, None]
        is_own = (every_column >= (columns - depths)[:, None]) & (every_column <= columns[:, None])
        grid = _grid(owners, lanes, len(self.lengths), int(lanes.max()) + 1)
        positions = self.next_positions[owners] - replaced + depths
        tokens = self._tensor(np.concatenate([branch.tokens for branch in branches]))
        layout = Layout(*map(self._tensor, (owners, lanes, columns, grid)))
        embeddings = self.model.get_input_embeddings()(tokens)
        visible = self._tensor((is_shared | is_own)[grid])
        states = self._forward(embeddings, self._tensor(positions), layout, visible)
        return self.head(states[self._tensor(sizes.cumsum() - 1)])

    def restart(self) -> torch.Tensor:
        self.owners, self.used, self.depth = np.arange(len(self.lengths)), self.lengths.copy(), 0
        prompt = np.arange(self.capacity) < self.lengths[:, None]
        self.visible[: len(prompt)] = self._tensor(prompt)
        return self.first_logits

    def step(self, parents: np.ndarray, tokens: np.ndarray) -> torch.Tensor:
        owners = self.owners = self.owners[parents]
        lanes, count = _places(owners), len(owners)
        columns, positions = self.used[owners] + lanes, self.next_positions[owners] + self.depth
        self.used += np.bincount(owners, minlength=len(self.used))
        self.depth += 1
        rows = np.stack([parents, tokens, positions, owners, lanes, columns])
        length = int(columns.max()) + 1
        if not self.static:
            live, places = np.unique(owners, return_inverse=True)
            grid = _grid(places, lanes, len(live), int(lanes.max()) + 1)
            gapped = self._tensor(live) if len(live) <= live[-1] else None
            return self._step(length, self._tensor(rows), self._tensor(grid), gapped)
        length = min(self.capacity, _round_up(length, 128))
        rows = np.pad(rows, ((0, 0), (0, min(len(self.visible), _row_bucket(count)) - count)))
        rows[5, count:] = self.capacity - 1  # padding rows write to a column that no real row uses
        grid = _grid(owners, lanes, self.crops, self.max_lanes)
        inputs = self._tensor(rows), self._tensor(grid)
        if self.model.device.type != "cuda":
            return self._step(length, *inputs)[:count]
        key = length, rows.shape, grid.shape
        return self.graphs.run(key, partial(self._step, length), inputs, state=self.visible)[:count]

    def _step(
        self, length: int, rows: torch.Tensor, grid: torch.Tensor, live: torch.Tensor | None = None
    ) -> torch.Tensor:
        parents, tokens, positions, owners, lanes, columns = rows.unbind()
        self.visible[: len(parents)] = self.visible[parents].scatter_(1, columns[:, None], True)
        embeddings = self.model.get_input_embeddings()(tokens)
        layout = Layout(owners, lanes, columns, grid, live)
        return self.head(self._forward(embeddings, positions, layout, self.visible[:, :length][grid]))

    def _forward(
        self, embeddings: torch.Tensor, positions: torch.Tensor, layout: Layout, visible: torch.Tensor
    ) -> torch.Tensor:
        hidden = ~visible[:, None, :, None].expand(-1, -1, -1, self.groups, -1).flatten(2, 3)
        mask = torch.zeros_like(hidden, dtype=embeddings.dtype).masked_fill_(hidden, -torch.inf)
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
        self.crops, self.capacity = crops, capacity

    def _widen(self, columns: int) -> None:
        """Make room for this many columns, keeping what the caches hold."""
        if columns < self.capacity:
            return
        more = _round_up(columns + 16, 64) - self.capacity
        self.graphs = GraphCache()
        for attention in self.attentions:
            attention.tree_keys = nn.functional.pad(attention.tree_keys, (0, 0, 0, more))
            attention.tree_values = nn.functional.pad(attention.tree_values, (0, 0, 0, more))
        self.visible = nn.functional.pad(self.visible, (0, more))
        self.capacity += more

    def release(self) -> None:
        self.graphs, self.crops = GraphCache(), 0
        for attention in self.attentions:
            attention.tree_keys = attention.tree_values = None

    def compile(self, **options: Any) -> None:
        """Layer by layer: identical layers share one compilation, so that a worker starts in seconds."""
        for layer in next(child for child in self.model.children() if isinstance(child, nn.ModuleList)):
            layer.compile(**options)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.model.device)


def _places(owners: np.ndarray) -> np.ndarray:
    """Each row's place among those of its owner; owners are sorted."""
    return np.arange(len(owners)) - np.searchsorted(owners, owners)


def _grid(owners: np.ndarray, lanes: np.ndarray, crops: int, width: int) -> np.ndarray:
    grid = np.zeros((crops, width), np.int64)
    grid[owners, lanes] = np.arange(len(owners))
    return grid


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _row_bucket(rows: int) -> int:
    """64, 128, 192, 256, 384, 512, 768, ...: few shapes, with at most a third of a large one wasted."""
    return _round_up(rows, max(64, 1 << max(0, (rows - 1).bit_length() - 2)))
