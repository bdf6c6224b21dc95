"""ovd-trainer export."""

from enum import StrEnum
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from ovd_manifests.cli import Overrides
from ovd_manifests.errors import UserError
from ovd_manifests.ownership.results import Results
from ovd_manifests.privacy import is_local_path
from ovd_manifests.store import Store
from ovd_trainer.cli.options import CheckpointPath, MovedEncoder, OneLabel, Queries, Threshold, default_out
from ovd_trainer.inference.asking import clean_queries

ONNX_FILE = "model.onnx"
QUERIES_FILE = "queries.npy"
ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


class ExportFormat(StrEnum):
    WEIGHTS = "weights"
    ONNX = "onnx"


def export(
    checkpoint: CheckpointPath,
    form: Annotated[ExportFormat, Option("--format")] = ExportFormat.WEIGHTS,
    queries: Queries = None,
    query_input: Annotated[
        bool, Option("--query-input", help="ONNX: take the queries as an input, rather than build them in.")
    ] = False,
    threshold: Threshold = None,
    one_label: OneLabel = None,
    image: Annotated[str | None, Option(metavar="FILE", help="ONNX: check it on this image too.")] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="[default: out/export-CHECKPOINT]")] = None,
    text_encoder: MovedEncoder = None,
    overrides: Overrides = None,
) -> None:
    """Write a model's learnt weights alone, or an ONNX model that runs without ovdkit."""
    store = Store(out or default_out("export", checkpoint.removesuffix(".safetensors")))
    if form == ExportFormat.WEIGHTS:
        onnx_options = (queries or None, query_input or None, threshold, one_label, image, overrides or None)
        if any(each is not None for each in onnx_options):
            raise UserError("weights are exported as they were trained: those options are for --format onnx")
        _export_weights(checkpoint, store)
        return
    names = clean_queries(queries) if queries else None
    if not all(map(find_spec, ONNX_PACKAGES)):
        raise UserError(f"install ovdkit's `onnx` extra, or run `pip install {' '.join(ONNX_PACKAGES)}`")
    files = Results(store, [ONNX_FILE, QUERIES_FILE])
    from ovd_manifests.arrays import array_bytes
    from ovd_trainer.inference.detector import Detector
    from ovd_trainer.inference.pictures import open_picture

    pictures = [open_picture(image)] if image else []
    detector = Detector(checkpoint, [*(overrides or ()), "run.precision=float32"], text_encoder, "cpu")
    if not detector.model.has_onnx:
        raise UserError(
            f"{detector.saved.url} cannot be exported to ONNX: only `finetune` and Deformable DETR can. "
            "--format weights takes every kind of detector"
        )
    from ovd_trainer.inference.export.job import checked_onnx

    search = detector.search(names, threshold, one_label=one_label)
    data, (agreeing, compared) = checked_onnx(detector, search, query_input, pictures)
    print(f"onnxruntime and PyTorch agree on {agreeing} of their {compared} best detections.")
    files.remove(QUERIES_FILE)
    _write(files, ONNX_FILE, data)
    if query_input:
        _write(files, QUERIES_FILE, array_bytes(detector.onnx_queries(search.queries, threshold)))


def _export_weights(checkpoint: str, store: Store) -> None:
    from ovd_trainer.checkpoint import EXPORTED
    from ovd_trainer.inference.export.weights import weights_bytes
    from ovd_trainer.pretrained import open_model

    files = Results(store, [EXPORTED])
    saved = open_model(checkpoint)
    _write(files, EXPORTED, weights_bytes(saved))
    if is_local_path(encoder := saved.header.text_encoder.name):
        print(f"On another machine it needs a copy of {encoder}, given as --text-encoder.")


def _write(files: Results, name: str, data: bytes) -> None:
    files.write(name, data)
    print(f"Wrote {files.store.show(name)} ({len(data) / 1e6:,.1f} MB)")
