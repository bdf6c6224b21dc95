"""The default corpus from start to finish, and each of its steps beside a baseline."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import torch
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from benchmarks.measure import Result, timed
from ovd_corpus.clip_files import clip_folder
from ovd_corpus.clusters import spherical_kmeans
from ovd_corpus.hardware import default_device
from ovd_corpus.names import concept_texts
from ovd_corpus.tagging import count_concepts
from ovd_corpus.text_encoder import TextEncoder
from ovd_manifests.corpus import Corpus
from ovd_manifests.store import Store
from ovd_pipeline.jobs.corpus.caption_files import cut_into_pieces, read_captions
from ovd_pipeline.jobs.corpus.job import UNIT_CONCEPTS
from ovd_pipeline.jobs.corpus.settings import CorpusSettings

BASELINE_TEXTS = 128  # open_clip pads each text to 77 tokens, so any texts cost the same
CLUSTERED = 7000  # concepts; scikit-learn takes minutes on them all


def run(data: Path) -> Iterator[Result]:
    yield mining(data / "coco/annotations/captions_train2017.json")
    clip_folder("RN50")  # a download is not timed
    with tempfile.TemporaryDirectory() as folder:
        program = [sys.executable, "-c", "from ovd_pipeline.cli import main; main()"]
        command = [*program, "corpus-clusters", "--data", folder, "--out", f"{folder}/corpus"]
        _, seconds = timed(partial(subprocess.run, command, check=True, capture_output=True))
        yield Result("Default corpus, whole command", seconds, "s")
        corpus = Corpus(Store(f"{folder}/corpus"))
        yield embedding(corpus)
        yield from clustering(corpus.embeddings[:: len(corpus.embeddings) // CLUSTERED])


def mining(path: Path) -> Result:
    """Reading included, and every word new to the tagger's cache."""
    (piece,) = cut_into_pieces(str(path))
    captions = sum(1 for _ in read_captions(piece))
    count_concepts(["a dog"])  # loads the dictionaries
    start = time.process_time()
    count_concepts(read_captions(piece))
    return Result("Concept mining, one core", captions / (time.process_time() - start), "captions/s")


def embedding(corpus: Corpus) -> Result:
    """Four of the job's units, spread over the alphabet. Both sides tokenise, and run in float32."""
    texts = concept_texts((each.name for each in corpus.concepts), corpus.template)
    device = default_device()
    units = [texts[start : start + UNIT_CONCEPTS] for start in range(0, len(texts), -(-len(texts) // 4))]
    encoder = TextEncoder.load("RN50", precision="float32")
    name = f"local-dir:{clip_folder('RN50')}"
    model = open_clip.create_model(name, device=device).eval()
    tokenize = open_clip.get_tokenizer(name)

    @torch.no_grad()
    def baseline(batch: list[str]) -> np.ndarray:
        return model.encode_text(tokenize(batch).to(device), normalize=True).cpu().numpy()

    np.testing.assert_allclose(encoder.encode(texts[:8]), baseline(texts[:8]), atol=1e-4)  # and warms both up
    _, ours = timed(lambda: [encoder.encode(unit) for unit in units])
    _, theirs = timed(lambda: [baseline(texts[at : at + 32]) for at in range(0, BASELINE_TEXTS, 32)])
    rate = sum(map(len, units)) / ours
    return Result("Concept embedding", rate, "concepts/s", "open_clip encode_text", BASELINE_TEXTS / theirs)


def clustering(vectors: np.ndarray) -> Iterator[Result]:
    def objective(centroids: np.ndarray) -> float:
        return float(1 - (vectors @ normalize(centroids).T).max(axis=1).mean())

    settings = CorpusSettings()
    for count in settings.cluster_counts:
        ours = objective(spherical_kmeans(vectors, count, settings.seed, settings.iterations))
        theirs = objective(KMeans(count, random_state=0).fit(vectors).cluster_centers_)
        name = f"k-means objective, {count:,} clusters of {len(vectors):,} concepts (lower is better)"
        yield Result(name, ours, "mean cosine distance", "scikit-learn KMeans", theirs)
