"""One run of `detect`: read, ask the model, draw and write, with a bounded number of images under way."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import chain, groupby
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
from PIL import Image
from tqdm import tqdm

from ovd_manifests.errors import UserError
from ovd_manifests.manifest import json_bytes
from ovd_trainer.inference.ahead import ahead
from ovd_trainer.inference.bulk.journal import Entry, Journal, digest_of
from ovd_trainer.inference.bulk.names import DETECTIONS, SKIPPED, picture_name, video_name
from ovd_trainer.inference.bulk.output import Output
from ovd_trainer.inference.bulk.prelabels import Add, Labelled, copy_image, open_dataset
from ovd_trainer.inference.bulk.shots import Shot, Skip, read_shots
from ovd_trainer.inference.bulk.sources import Source, valid_text
from ovd_trainer.inference.detector import Detector
from ovd_trainer.inference.pictures import jpeg_bytes
from ovd_trainer.inference.result import Detection, draw_detections
from ovd_trainer.inference.search import Search
from ovd_trainer.inference.video import write_video

LOG_FILE_SECONDS = 30  # between redrawings of the bar, when nobody is watching


@dataclass
class Summary:
    images: int = 0
    videos: int = 0
    frames: int = 0
    reused: int = 0  # images and frames that an earlier run had done
    objects: Counter[str] = field(default_factory=Counter)
    skipped: list[Skip] = field(default_factory=list)


class _Finished(NamedTuple):
    shot: Shot
    entry: Entry
    drawn_frame: Image.Image | None
    copy: str | None  # its name in the dataset


class Job:
    def __init__(
        self, detector: Detector, search: Search, sources: Sequence[Source], out: Output, every: int = 1
    ) -> None:
        self.detector = detector
        self.search = search
        self.sources = sources
        self.out = out
        self.every = every
        self.summary = Summary()

    def run(self) -> Summary:
        depth = self.search.recipe.run.micro_batch
        with self.out.locked(), ExitStack() as writing:
            journal = Journal(self.out.store, self._fingerprint())
            shots = read_shots(self.sources, journal, self.every, depth, self.summary.skipped.append)
            answers = self.search.run((shot, None if shot.known else shot.hand_over()) for shot in shots)
            first = next(answers, None)
            if first is None:  # an earlier run's output is still whole
                raise self._nothing_readable()
            self.out.begin(journal.is_new)
            journal.forget_other_runs()
            writing.callback(journal.flush)

            listing = writing.enter_context(self.out.create(DETECTIONS))
            add_labels = None
            if self.out.is_dataset:
                add_labels = writing.enter_context(open_dataset(self.out, self._labels()))
            for finished in self._with_videos(ahead(self._finish, chain([first], answers), depth)):
                if finished.entry != finished.shot.known:
                    journal.add(finished.entry)
                self._record(finished, listing, add_labels)
            listing.write(b"\n]\n")
            self.out.remove_stale_files()
            if self.summary.skipped:
                self.out.write(SKIPPED, json_bytes(list(map(self._skip_row, self.summary.skipped))))
        return self.summary

    def _fingerprint(self) -> str:
        """Of all that the detections in an image depend on."""
        search = self.search
        rule = [np.asarray(part).tolist() for part in search.rule]
        model = [version("ovdkit"), self.detector.saved.identity, search.recipe.model, search.recipe.test]
        question = [
            search.queries,
            rule,
            search.tile,
            search.is_limit_set,
            search.recipe.goat,
            search.recipe.run.precision,
        ]
        return digest_of(msgspec.json.encode([model, question]))

    def _labels(self) -> dict[str, str]:
        """Trained classes are spelt as in their dataset, so that the pre-labels can join it."""
        spellings = self.detector.calibration.labels()
        labels = {query: " ".join(spellings.get(query, query).split()) for query in self.search.queries}
        if len(set(labels.values())) < len(labels):
            return {query: " ".join(query.split()) for query in labels}
        return labels

    def _finish(self, answer: tuple[Shot, list[Detection]]) -> _Finished:
        """All that need not happen in order."""
        shot, detections = answer
        entry = shot.known or Entry(shot.stem, shot.digest, shot.picture().size, detections, "")
        drawn_frame = None
        if self.out.with_pictures and shot.frame:
            drawn_frame = draw_detections(shot.picture(), entry.detections, self.search.queries)
        elif self.out.with_pictures:
            entry = msgspec.structs.replace(entry, picture=self._write_picture(shot, entry))
        copy = copy_image(self.out, shot) if self.out.is_dataset else None
        return _Finished(shot, entry, drawn_frame, copy)

    def _write_picture(self, shot: Shot, entry: Entry) -> str:
        name = picture_name(shot.stem)
        if entry.picture and self.out.holds(name, entry.picture):
            self.out.keep(name)
            return entry.picture
        data = jpeg_bytes(draw_detections(shot.picture(), entry.detections, self.search.queries))
        self.out.write(name, data)
        return digest_of(data)

    def _with_videos(self, shots: Iterable[_Finished]) -> Iterator[_Finished]:
        """The same shots, after adding each frame to its video and moving the progress bar."""
        interval = 0.3 if sys.stderr.isatty() else LOG_FILE_SECONDS
        timing: dict[str, Any] = {"mininterval": interval, "delay": interval, "miniters": 0}
        with tqdm(desc="detect", total=len(self.sources), unit="file", leave=False, **timing) as bar:
            for done, (source, members) in enumerate(groupby(shots, lambda each: each.shot.source), 1):
                with ExitStack() as writing:
                    video = None
                    for finished in members:
                        if frame := finished.shot.frame:
                            bar.set_postfix_str(f"frame {frame.number:,}", refresh=False)
                            bar.update(0)
                        if frame and finished.drawn_frame:
                            if video is None:
                                file = writing.enter_context(self.out.create(video_name(source.stem)))
                                rate = frame.rate / self.every
                                video = writing.enter_context(write_video(file, frame.picture.size, rate))
                            video.add(finished.drawn_frame, frame.time)
                        yield finished
                bar.set_postfix_str("", refresh=False)
                bar.update(min(len(self.sources), done + len(self.summary.skipped)) - bar.n)

    def _record(self, finished: _Finished, listing: BinaryIO, add_labels: Add | None) -> None:
        shot, entry, _, copy = finished
        summary = self.summary
        row = msgspec.json.format(msgspec.json.encode([self._row(shot, entry)]))
        listing.write((b"," if summary.images + summary.frames else b"[") + row[1:-2])
        if add_labels and copy:
            add_labels(Labelled(copy, entry.size, entry.detections))
        summary.images += shot.frame is None
        summary.frames += shot.frame is not None
        summary.videos += shot.frame is not None and shot.frame.number == 0
        summary.reused += shot.known is not None
        summary.objects.update(each.query for each in entry.detections)

    def _named(self, source: Source) -> str:
        """A dataset is passed on to others, so it holds no paths of this machine."""
        return source.name if self.out.is_dataset else source.shown

    def _skip_row(self, skip: Skip) -> dict[str, str]:
        return {"image": self._named(skip.source), "reason": skip.reason}

    def _row(self, shot: Shot, entry: Entry) -> dict[str, Any]:
        row: dict[str, Any] = {"image": self._named(shot.source)}
        if shot.frame:
            row |= {"frame": shot.frame.number, "time": round(shot.frame.time, 4)}
        if self.out.with_pictures:
            name = (video_name if shot.frame else picture_name)(shot.source.stem)
            row["picture"] = name if self.out.is_dataset else valid_text(self.out.store.show(name))
        row |= {"width": entry.size[0], "height": entry.size[1]}
        return row | {"detections": [each._asdict() for each in entry.detections]}

    def _nothing_readable(self) -> UserError:
        first, *others = self.summary.skipped
        rest = f"; nor can any of the other {len(others):,} files be read" if others else ""
        return UserError(f"{first.source.shown}: {first.reason}{rest}")
