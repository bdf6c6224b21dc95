"""checkpoints/step-N.safetensors: one file with a run's tensors, and its settings as JSON in the header."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ovd_corpus.clip_files import clip_reference, same_encoder
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import FORMAT_VERSION, ModelRef, change_locations, check_version
from ovd_manifests.privacy import locate, shareable
from ovd_manifests.settings import as_plain
from ovd_manifests.store import Store
from ovd_trainer.calibration import Calibration
from ovd_trainer.data.loader import Position
from ovd_trainer.history import History
from ovd_trainer.models import build_model, text_side
from ovd_trainer.models.base import DetectionModel
from ovd_trainer.models.parts.backbones import Backbone, build_backbone
from ovd_trainer.models.text import Lesson, TextSide
from ovd_trainer.recipe import OwlSettings, Recipe, resolve_recipe

FOLDER = "checkpoints"
NAMES = rf"{FOLDER}/step-\d{{8,}}\.safetensors"
BEST = f"{FOLDER}/best.safetensors"
EXPORTED = "ovdkit.safetensors"  # in a folder or Hub repository
HEADER_KEY = "ovdkit"
CHECKSUM = "checksum"  # a key of the header, which ovdkit 0.2 did not write
Groups = dict[str, dict[str, Tensor]]  # tensors are stored as "group/name"


class DamagedCheckpoint(UserError):
    pass


class Validation(msgspec.Struct):
    shards: int  # their fingerprint
    step: int
    precision: float  # AP


class Borrowed(msgspec.Struct):
    """The backbone's tensors that an export leaves out, because they are as they were published."""

    revision: str
    checksum: str


class Header(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    recipe: dict[str, Any]
    text_encoder: ModelRef
    text_width: int
    step: int  # optimiser steps taken
    shards: str  # where they were, for messages
    shards_fingerprint: int
    init: str | None  # the checkpoint that the run was started from
    position: Position
    class_names: list[str]  # all that had boxes, in this run or the ones it was started from
    caption_position: Position | None = None
    other_inputs: dict[str, int] = {}  # a fingerprint of the corpus and of the caption shards, by option
    lessons: list[Lesson] = []  # what each run has taught a pretrained detector
    validation: Validation | None = None  # of the best checkpoint
    ran: dict[str, str] = {}  # the first rank's precision and fast paths, since the run last started
    calibration: Calibration = msgspec.field(default_factory=Calibration)
    borrowed: Borrowed | None = None


def with_locations(header: Header, change: Callable[[str], str]) -> Header:
    """With `privacy.shareable` or `privacy.locate` applied to each path and URL."""
    return msgspec.structs.replace(
        header,
        recipe=change_locations(header.recipe, change),
        text_encoder=ModelRef(change(header.text_encoder.name), header.text_encoder.revision),
        shards=change(header.shards),
        init=header.init and change(header.init),
    )


def saved_names(run: Store) -> list[str]:
    """A run's checkpoints, oldest first."""
    return [name for name in run.sizes(FOLDER) if re.fullmatch(NAMES, name)]


def checkpoint_bytes(header: Header, groups: Groups) -> bytes:
    tensors = {
        f"{group}/{name}": tensor.detach().cpu().contiguous()
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    values = as_plain(with_locations(header, shareable))
    values[CHECKSUM] = _checksum(values, sorted(tensors.items()))
    return safetensors.torch.save(tensors, {HEADER_KEY: msgspec.json.encode(values).decode()})


def write_checkpoint(run: Store, header: Header, groups: Groups, keep: int) -> None:
    """Older checkpoints go only once this one is whole."""
    name = BEST if header.validation else f"{FOLDER}/step-{header.step:08d}.safetensors"
    with run.create(name) as file:
        file.write(checkpoint_bytes(header, groups))
    if name == BEST:
        return
    # A later one is there only if it was damaged. It is replaced when the run gets that far.
    for older in [each for each in saved_names(run) if each <= name][:-keep]:
        run.remove(older)


def looks_like_checkpoint(store: Store, name: str) -> bool:
    if not store.is_file(name):
        return False
    with store.open(name) as file:
        return f'{{"__metadata__":{{"{HEADER_KEY}":'.encode() in file.read(64)


def published_backbone(backbone: Backbone) -> dict[str, Tensor]:
    """Its published weights, with the names and types that they have in a detector."""
    backbone.load_pretrained()
    return backbone.state_dict(prefix="backbone.")


def weights_checksum(weights: dict[str, Tensor]) -> str:
    return _checksum({}, sorted(weights.items()))


def _checksum(header: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> str:
    """SHA-256 of the rest of the header, and of each tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(msgspec.json.encode(header))
    for name, tensor in tensors:
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Checkpoint:
    """A checkpoint file, or a run's folder: its best if it keeps one, and otherwise its latest whole one."""

    identity: str  # differs between any two models

    def __init__(self, url: str | os.PathLike[str], latest: bool = False) -> None:
        store, names = _locate(os.fspath(url))
        if not latest and re.fullmatch(NAMES, names[-1]) and store.is_file(BEST):
            names.append(BEST)
        damage: list[DamagedCheckpoint] = []
        for name in reversed(names):
            try:
                self._fetch(store, name)
                self.header = self._checked_header()
                break
            except DamagedCheckpoint as error:
                damage.append(error)
        else:
            raise damage[0]
        for problem in damage:
            print(f"{problem}. Using {self.url} instead.", file=sys.stderr)

    def recipe(self, overrides: list[str] | None = None) -> Recipe:
        return resolve_recipe(self.header.recipe, overrides, self.url)

    def tensors(self, group: str) -> dict[str, Tensor]:
        with self._open() as file:
            keys = filter(lambda key: key.startswith(f"{group}/"), file.keys())
            own = {key.removeprefix(f"{group}/"): file.get_tensor(key) for key in keys}
        if group == "model" and self.header.borrowed:
            return own | self._borrow(self.header.borrowed, own)
        return own

    def history(self) -> History:
        return History(set(self.tensors("history")["images"].tolist()), set(self.header.class_names))

    def text(self, recipe: Recipe, moved_to: str | None = None) -> TextSide:
        """`moved_to` says where the text encoder is, if its folder has moved."""
        encoder = self.header.text_encoder
        if moved_to is not None:
            encoder = clip_reference(moved_to)
            self.check_encoder(encoder, "--text-encoder")
        return text_side(recipe, encoder, self.header.lessons)

    def model(self, recipe: Recipe, text: TextSide | None = None) -> DetectionModel:
        """The recipe's model with these weights."""
        model = build_model(recipe, self.header.text_width, text or self.text(recipe))
        self.load_into(model, self.tensors("model"))
        return model

    def load_into(self, model: DetectionModel, weights: dict[str, Tensor]) -> None:
        """They must fit it exactly."""
        wanted = {(key, tensor.shape) for key, tensor in model.stored_weights().items()}
        stored = {(key, tensor.shape) for key, tensor in weights.items()}
        if unfit := sorted({key for key, _ in wanted ^ stored}):
            raise UserError(
                f"{self.url} does not fit the `model` settings: {len(unfit)} tensors differ, like {unfit[0]}"
            )
        model.load_state_dict(weights, strict=False)

    def check_encoder(self, other: ModelRef, whose: str) -> None:
        if not same_encoder(own := self.header.text_encoder, other):
            raise UserError(
                f"{self.url} was trained with text encoder {own.name} ({own.revision[:8]}), "
                f"but {whose} has {other.name} ({other.revision[:8]})"
            )

    def _borrow(self, borrowed: Borrowed, own: dict[str, Tensor]) -> dict[str, Tensor]:
        settings = self.recipe().model
        assert not isinstance(settings, OwlSettings)
        with torch.random.fork_rng(devices=[]):  # so that --init starts as it would from the whole checkpoint
            backbone = build_backbone(settings.backbone)
        backbone.revision = borrowed.revision
        rest = {name: tensor for name, tensor in published_backbone(backbone).items() if name not in own}
        if weights_checksum(rest) != borrowed.checksum:
            raise UserError(
                f"{self.url} takes its frozen weights from {backbone.fetch()}, which are not those "
                "that it was trained with"
            )
        return rest

    def _fetch(self, store: Store, name: str) -> None:
        self.url = store.show(name)
        self._path = store.path(name)
        if not store.is_local:
            self._download = TemporaryDirectory()
            self._path = str(Path(self._download.name, "checkpoint"))
            store.fs.get_file(store.path(name), self._path)

    def _checked_header(self) -> Header:
        with self._open() as file:
            try:
                values = msgspec.json.decode((file.metadata() or {}).get(HEADER_KEY, "{}"), type=dict)
                check_version(msgspec.convert(values.get("format_version", 0), int), self.url)
                stored = values.pop(CHECKSUM, None)
                tensors = ((name, file.get_tensor(name)) for name in sorted(file.keys()))
                self.identity = _checksum(values, tensors)
                if stored not in (None, self.identity):
                    raise DamagedCheckpoint(f"{self.url} is damaged: wrong checksum")
                return with_locations(msgspec.convert(values, Header), locate)
            except msgspec.DecodeError as error:
                raise DamagedCheckpoint(f"{self.url} is not an ovdkit checkpoint: {error}") from None

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with safe_open(self._path, "pt") as file:
                yield file
        except SafetensorError as error:
            raise DamagedCheckpoint(f"{self.url} is damaged, or not a checkpoint: {error}") from None


def _locate(url: str) -> tuple[Store, list[str]]:
    store = Store(url)
    if not store.is_local:
        store.exists()  # refuses storage that cannot be reached
    if store.is_file():
        return store, [""]
    if names := saved_names(store):
        return store, names
    if store.is_file(EXPORTED):
        return store, [EXPORTED]
    raise UserError(f"{url} is neither a checkpoint nor a training run with one in {FOLDER}/")
