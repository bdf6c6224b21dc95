"""Finding and checking what a corpus is made from, before anything is written."""

import hashlib
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from ovd_corpus.concepts import CLIP_NOUNS, IMAGENET, SYNONYMS
from ovd_manifests.errors import UserError
from ovd_manifests.privacy import shareable, without_secrets
from ovd_manifests.settings import bundled_names
from ovd_manifests.store import Store
from ovd_pipeline.datasets.rare_names import read_lvis_validation
from ovd_pipeline.datasets.spec import load_spec
from ovd_pipeline.jobs.corpus.caption_files import Piece, cut_into_pieces, fingerprint
from ovd_pipeline.jobs.corpus.lists import ConceptList, read_list


@dataclass
class Inputs:
    captions: dict[str, list[Piece]]  # by the name that concepts.parquet gives the source
    lists: dict[str, ConceptList]
    held_out: list[str]
    allowed: list[str]  # base names, which stay although their head is held out

    def fingerprints(self) -> dict[str, str]:
        contents: dict[str, object] = {f"list {name}": each.mentions for name, each in self.lists.items()}
        if self.held_out:
            contents["excluded names"] = [sorted(self.held_out), sorted(self.allowed)]
        return {f"captions {name}": fingerprint(pieces) for name, pieces in self.captions.items()} | {
            name: digest(value) for name, value in contents.items()
        }


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def read_inputs(
    data: str, captions: Sequence[str] = (), lists: Sequence[str] = (), exclude: Sequence[str] = ()
) -> Inputs:
    caption_paths = _distinct(captions or training_captions(data))
    list_paths = _distinct(lists)
    names = [_file_name(path) for path in (*caption_paths, *list_paths)] + [
        IMAGENET,
        CLIP_NOUNS,
        SYNONYMS,
    ]

    def source_name(path: str) -> str:
        return name if names.count(name := _file_name(path)) == 1 else shareable(path)

    splits = [_novel_and_base_names(argument, data) for argument in exclude]
    return Inputs(
        {source_name(path): cut_into_pieces(path) for path in caption_paths},
        {source_name(path): read_list(path) for path in list_paths},
        [name for novel, _ in splits for name in novel],
        [name for _, base in splits for name in base],
    )


def training_captions(data: str) -> list[str]:
    """COCO's and CC3M's, where the data folder has them. CC3M's TSV is the fuller of its two forms."""
    store = Store(data)
    coco = "coco/annotations/captions_train2017.json"
    files = store.sizes("cc3m")
    tables = [name for name in files if name.endswith(".tsv") and "val" not in name.lower()]
    downloads = ["cc3m"] if any(name.endswith(".tar") for name in files) else []
    if len(tables) > 1:
        raise UserError(f"{store.show('cc3m')} has several TSV files: name the ones to mine with --captions")
    return [store.address(name) for name in ([coco] if store.exists(coco) else []) + (tables or downloads)]


def _file_name(path: str) -> str:
    return posixpath.basename(without_secrets(path))


def _distinct(paths: Sequence[str]) -> list[str]:
    for path in paths:
        if not Store(path).exists():
            raise UserError(f"{path} does not exist")
    return sorted({Store(path).location for path in paths})


def _novel_and_base_names(argument: str, data: str) -> tuple[list[str], list[str]]:
    """Of a dataset, of LVIS's annotation file, or of a list of novel names."""
    lvis_file: str | None = argument
    if argument in bundled_names("datasets") or argument.lower().endswith((".yaml", ".yml")):
        spec = load_spec(argument, data)
        if spec.novel_classes:
            novel, base = (
                [spec.names.get(n, n) for n in each] for each in (spec.novel_classes, spec.base_classes)
            )
            return novel, base
        lvis_file = spec.annotations if spec.benchmark == "lvis" else spec.lvis_val
    if not lvis_file:
        raise UserError(f"--exclude {argument}: that dataset has no novel classes")
    if not Store(lvis_file).exists():
        raise UserError(f"--exclude takes a dataset or a file, and {lvis_file} does not exist")
    if not lvis_file.lower().endswith(".json"):
        return list(read_list(lvis_file).mentions), []
    _, rare, base = read_lvis_validation(lvis_file)
    return rare, base
