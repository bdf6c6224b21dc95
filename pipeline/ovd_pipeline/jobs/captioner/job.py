"""`train-captioner`: embed the crops on the Ray runner, then train. Running it again continues it."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from ovd_corpus.clip_files import clip_reference
from ovd_manifests.arrays import join_arrays
from ovd_manifests.errors import UserError
from ovd_manifests.hub import model_folder, model_revision
from ovd_manifests.manifest import MANIFEST, Manifest, ModelRef, damaged_files, read_manifest
from ovd_manifests.ownership import claims
from ovd_manifests.ownership.claims import Claim
from ovd_manifests.ownership.layout import Layout
from ovd_manifests.settings import as_plain
from ovd_manifests.store import Store
from ovd_pipeline.captioning.files import MODEL_FILES, has_model_files
from ovd_pipeline.engine.ledger import Ledger, Receipt
from ovd_pipeline.engine.runner import Runner
from ovd_pipeline.engine.task import Hardware, Stage, Task, all_receipts
from ovd_pipeline.jobs.captioner.settings import StyleSettings
from ovd_pipeline.jobs.captioner.sources import excluded_images, read_chunks

LAYOUT = Layout(r"[^/]+\.(json|txt|jinja|model|safetensors)")  # whatever transformers writes, or would read


def embed_and_train(
    settings: StyleSettings,
    data: str,
    earlier_runs: list[str],
    out: Store,
    runner: Runner,
    before_training: Callable[[], None] = lambda: None,
) -> Manifest:
    """`before_training` is the moment to close the runner, so that training has the whole machine."""
    if not out.is_local:
        raise UserError(f"a captioner is trained into a local folder, not {out.show()}")
    counts = Counter[str]()
    chunks = [msgspec.json.encode(chunk) for chunk in read_chunks(settings, data, earlier_runs, counts)]
    excluded = excluded_images(settings, data)
    digest = hashlib.sha256(repr(sorted(excluded)).encode())
    for chunk in chunks:
        digest.update(chunk)
    claim = Claim(as_plain(settings), {"examples": digest.hexdigest()}, {}, {})
    if earlier := claims.earlier_claim(out, "captioner", LAYOUT):
        claims.check_same_run(out, earlier, claim.settings, claim.inputs)
    if manifest := claims.finished_manifest(out, LAYOUT):
        return manifest
    if out.exists(MANIFEST):
        for name, problem in damaged_files(out, read_manifest(out).files).items():
            raise UserError(f"{out.show(name)}: {problem}; delete that folder to train again")

    language_model = _language_model(settings.language_model)
    claim.models = {
        "image_encoder": clip_reference(settings.image_encoder),
        "language_model": ModelRef(settings.language_model, model_revision(language_model)),
    }
    ledger = Ledger(out, earlier or claim)
    claims.stake(out, ledger.claim)
    task = Task("examples", "chunks", [1] * len(chunks), partial(_example_stage, ledger, excluded), ledger)
    for unit in task.unfinished():
        out.write(ledger.scratch(f"chunks/{unit}.json"), chunks[unit])
    runner.run(task, task.unfinished())
    before_training()
    receipts = all_receipts(task)
    for receipt in receipts:
        counts.update(receipt.counts)
    if not counts["crops"]:
        raise UserError(f"no image could be used: {', '.join(counts)}")

    start = time.monotonic()
    _train(ledger, receipts, counts["crops"], language_model, settings)
    manifest = Manifest(
        kind="captioner",
        settings=claim.settings,
        models=ledger.claim.models,
        inputs=claim.inputs,
        counts=dict(sorted(counts.items())),
        seconds={
            "examples": round(sum(r.seconds for r in receipts), 2),
            "training": round(time.monotonic() - start, 2),
        },
        files={name: out.file_info(name) for name in LAYOUT.present(out)},
    )
    claims.finish(out, LAYOUT, manifest)
    return manifest


def _language_model(name: str) -> Path:
    folder = model_folder(name, MODEL_FILES, has_model_files)
    if (kind := msgspec.json.decode((folder / "config.json").read_bytes()).get("model_type")) != "gpt2":
        raise UserError(f"language_model '{name}' is a {kind} model; the style captioner needs a GPT-2")
    return folder


def _example_stage(ledger: Ledger, excluded: set[str], hardware: Hardware) -> Stage:
    from ovd_pipeline.jobs.captioner.examples import ExampleStage  # torch is for workers only

    return ExampleStage(ledger, excluded, hardware)


def _train(
    ledger: Ledger, receipts: list[Receipt], crops: int, language_model: Path, settings: StyleSettings
) -> None:
    from ovd_pipeline.jobs.captioner.processes import run_on_each_gpu
    from ovd_pipeline.jobs.captioner.training import TrainingFiles, train_and_save

    out = ledger.out
    joined = ledger.scratch("embeddings.npy")
    parts = {
        min(receipt.files).removesuffix(".npy"): receipt.counts["crops"]
        for receipt in receipts
        if receipt.files
    }
    if not out.exists(joined):
        join_arrays(out, [f"{part}.npy" for part in parts], joined, crops)
    files = TrainingFiles(
        embeddings=Path(out.path(joined)),
        tables={Path(out.path(f"{part}.parquet")): count for part, count in parts.items()},
        language_model=language_model,
        checkpoints=Path(out.path(ledger.scratch("checkpoints"))),
        out=Path(out.root),
    )
    encoder = ledger.claim.models["image_encoder"].shareable()
    run_on_each_gpu(partial(train_and_save, files, encoder, settings))
