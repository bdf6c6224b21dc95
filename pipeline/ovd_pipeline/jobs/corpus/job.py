"""From checked inputs to a finished corpus. Running it again continues it."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import msgspec

from ovd_corpus.concepts import Sources, imagenet_source, merge_sources, stand_in_sources
from ovd_corpus.names import concept_texts
from ovd_manifests.arrays import array_bytes, join_arrays, read_array
from ovd_manifests.checksums import FileInfo
from ovd_manifests.corpus import CONCEPTS, EMBEDDINGS, EXCLUDED, Concept, centroids_name, concepts_bytes
from ovd_manifests.errors import UserError
from ovd_manifests.manifest import MANIFEST, Manifest
from ovd_manifests.ownership import claims
from ovd_manifests.ownership.claims import Claim
from ovd_manifests.ownership.layout import Layout
from ovd_manifests.settings import as_plain
from ovd_manifests.store import Store
from ovd_pipeline.datasets.rare_names import NameFilter
from ovd_pipeline.engine.ledger import Ledger, Receipt
from ovd_pipeline.engine.models import fetch_model
from ovd_pipeline.engine.repair import reopen_damaged
from ovd_pipeline.engine.resources import ONE_CORE
from ovd_pipeline.engine.runner import Runner
from ovd_pipeline.engine.task import Task, all_receipts, build_stage, unit_sizes
from ovd_pipeline.jobs.corpus.caption_files import PIECE_BYTES
from ovd_pipeline.jobs.corpus.inputs import Inputs, digest
from ovd_pipeline.jobs.corpus.settings import CorpusSettings
from ovd_pipeline.reports.summary import FROM_SOURCE

COMMAND = "corpus-clusters"
LAYOUT = Layout(r"(concepts|excluded)\.parquet|(embeddings|centroids-\d+)\.npy|manifest\.json")
UNIT_CONCEPTS = 512  # the same on any hardware, so that the embeddings do not depend on it


def build_corpus(settings: CorpusSettings, inputs: Inputs, out: Store, runner: Runner) -> Manifest:
    stand_in = settings.imagenet and not inputs.captions if settings.stand_in is None else settings.stand_in
    recorded = as_plain(settings) | {
        "command": COMMAND,
        "clusters": settings.cluster_counts,
        "stand_in": stand_in,
    }
    del recorded["threads"]
    build = _Build(settings, inputs, runner)
    with build.timing("gather"):
        sources: Sources = {name: each.mentions for name, each in inputs.lists.items()}
        sources |= (imagenet_source() if settings.imagenet else {}) | (stand_in_sources() if stand_in else {})
        selection = None if inputs.captions else build.select(sources)  # refuses too many clusters early
        fingerprints = inputs.fingerprints() | {"word lists": digest(sources)}

    earlier = _earlier_claim(out, recorded, fingerprints)
    if manifest := claims.finished_manifest(out, LAYOUT):
        return manifest
    pinned = earlier.models["text_encoder"] if earlier else None
    models = {"text_encoder": fetch_model("text_encoder", settings.text_encoder, pinned)}
    if earlier and out.exists(MANIFEST):  # it may come from a machine that has the encoder elsewhere
        earlier.models = models
    units = {"concepts": UNIT_CONCEPTS, "caption_bytes": PIECE_BYTES}
    ledger = Ledger(out, earlier or Claim(recorded, fingerprints, models, units))
    claims.stake(out, ledger.claim)
    try:
        reopen_damaged(out)
        concepts, excluded = selection or build.select(sources | build.mine(ledger))
        files = {
            EMBEDDINGS: build.embed(ledger, concepts),
            CONCEPTS: out.write(CONCEPTS, concepts_bytes(concepts)),
        }
        if inputs.held_out:
            files[EXCLUDED] = out.write(EXCLUDED, concepts_bytes(excluded))
        files |= build.cluster(ledger)
    except (UserError, OSError):
        if manifest := claims.finished_manifest(out, LAYOUT):  # a twin finished, and cleared the work folder
            return manifest
        raise
    build.counts.update(FROM_SOURCE + source for concept in concepts for source in concept.sources)
    manifest = Manifest(
        kind="corpus",
        settings=recorded,
        models=models,
        inputs=fingerprints,
        units=ledger.claim.units,
        counts=dict(sorted(build.counts.items())),
        seconds={name: round(value, 2) for name, value in build.seconds.items()},
        files=files,
    )
    claims.finish(out, LAYOUT, manifest)
    return manifest


def _earlier_claim(out: Store, settings: dict[str, Any], inputs: dict[str, str]) -> Claim | None:
    """Of this same run. A different one is refused, unless it stopped before it embedded anything."""
    earlier = claims.earlier_claim(out, "corpus", LAYOUT)
    if earlier is None:
        return None
    has_embedded = out.exists(MANIFEST) or out.exists(Ledger(out, earlier).scratch("embedded"))
    is_corpus = earlier.settings.get("command") == COMMAND
    if is_corpus and not has_embedded and claims.changes_since(earlier, settings, inputs):
        claims.abandon_work(out, LAYOUT)  # most likely stopped by a fault in its inputs, now put right
        return None
    claims.check_same_run(out, earlier, settings, inputs)
    return earlier


class _Build:
    """The steps of a run, and what they count."""

    def __init__(self, settings: CorpusSettings, inputs: Inputs, runner: Runner) -> None:
        self.settings = settings
        self.inputs = inputs
        self.runner = runner
        self.counts = Counter(
            lines_without_letters=sum(each.without_letters for each in inputs.lists.values())
        )
        self.seconds: dict[str, float] = {}

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.seconds[step] = time.monotonic() - start

    def mine(self, ledger: Ledger) -> Sources:
        """The frequent concepts of each caption source."""
        captions = self.inputs.captions
        threshold = self.settings.frequency_above
        pieces = [piece for each in captions.values() for piece in each]
        stage = partial(build_stage, "ovd_pipeline.jobs.corpus.mining", "MiningStage", ledger, pieces)
        sizes = [-(-len(piece.span) // 1_000_000) for piece in pieces]
        receipts = iter(self._run(Task("mining", "MB", sizes, stage, ledger, needs=ONE_CORE)))
        sources: Sources = {}
        for source, own_pieces in captions.items():
            mentions = Counter[str]()
            for receipt in islice(receipts, len(own_pieces)):
                for name in receipt.files:
                    mentions.update(msgspec.json.decode(ledger.out.read(name)))
            sources[source] = {name: count for name, count in mentions.items() if count > threshold}
            self.counts["rare_concepts"] += len(mentions) - len(sources[source])
            if not sources[source]:
                raise UserError(
                    f"no noun in {source} is mentioned more than {threshold} times (the most is "
                    f"{max(mentions.values(), default=0)}): lower --set frequency_above"
                )
        return sources

    def select(self, sources: Sources) -> tuple[list[Concept], list[Concept]]:
        """The concepts that are kept, and those that --exclude removes."""
        is_held_out = NameFilter(self.inputs.held_out, self.inputs.allowed, match="head").matches
        kept: list[Concept] = []
        excluded: list[Concept] = []
        for concept in merge_sources(sources):
            (excluded if self.inputs.held_out and is_held_out(concept.name) else kept).append(concept)
        if (clusters := self.settings.cluster_counts[-1]) > len(kept):
            raise UserError(
                f"cannot make {clusters:,} clusters of {len(kept):,} concepts: "
                "add sources, or lower --set clusters"
            )
        self.counts.update(concepts=len(kept), excluded_concepts=len(excluded))
        return kept, excluded

    def embed(self, ledger: Ledger, concepts: list[Concept]) -> FileInfo:
        texts = concept_texts((concept.name for concept in concepts), self.settings.template)
        stage = partial(
            build_stage,
            "ovd_pipeline.jobs.corpus.embedding",
            "ConceptStage",
            ledger,
            ledger.scratch("embedded"),
            texts,
        )
        sizes = unit_sizes(len(texts), ledger.claim.units["concepts"])
        receipts = self._run(Task("embedding", "concepts", sizes, stage, ledger))
        claims.stake(ledger.out, ledger.claim)  # until it had embedded something, another run could take over
        parts = [name for receipt in receipts for name in receipt.files]
        return join_arrays(ledger.out, parts, EMBEDDINGS, len(texts))

    def cluster(self, ledger: Ledger) -> dict[str, FileInfo]:
        """In this process, which has all the cores and no torch, beside which FAISS crashes on macOS."""
        from ovd_corpus.clusters import spherical_kmeans

        out = ledger.out
        settings = self.settings
        files = {}
        with self.timing("clustering"):
            embeddings = read_array(out, EMBEDDINGS)
            for clusters in settings.cluster_counts:
                if not out.exists(name := centroids_name(clusters)):
                    centroids = spherical_kmeans(embeddings, clusters, settings.seed, settings.iterations)
                    ledger.write(name, array_bytes(centroids))
                files[name] = out.file_info(name)
        return files

    def _run(self, task: Task) -> list[Receipt]:
        self.runner.run(task, task.unfinished())
        receipts = all_receipts(task)
        for receipt in receipts:
            self.counts.update(receipt.counts)
        self.seconds[task.name] = sum(receipt.seconds for receipt in receipts)
        return receipts
