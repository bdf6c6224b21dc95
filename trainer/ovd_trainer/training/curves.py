"""A TensorBoard event file, written directly so that a full disk is reported like any other write."""

import time
from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ovd_manifests.errors import UserError
from ovd_manifests.store import Store
from ovd_trainer.inference.pictures import jpeg_bytes

FOLDER = "tensorboard"


class Curves:
    def __init__(self, out: Store, first_step: int) -> None:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"{FOLDER}/events.out.tfevents.{seconds}.{nanoseconds:09d}"
        self._path = Path(out.path(name))
        self._shown = out.show(name)
        self._append(Event(file_version="brain.Event:2"))
        # This hides what a killed run logged after its last checkpoint.
        self._append(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def plot(self, step: int, values: dict[str, float]) -> None:
        points = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._append(Event(step=step, summary=Summary(value=points)))

    def show(self, step: int, pictures: Sequence[Image.Image]) -> None:
        for number, picture in enumerate(pictures, 1):
            image = Summary.Image(
                width=picture.width, height=picture.height, encoded_image_string=jpeg_bytes(picture, 85)
            )
            self._append(
                Event(
                    step=step,
                    summary=Summary(value=[Summary.Value(tag=f"predictions/{number}", image=image)]),
                )
            )

    def _append(self, event: Event) -> None:
        event.wall_time = time.time()
        try:
            self._path.parent.mkdir(exist_ok=True, parents=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            raise UserError(
                f"cannot write {self._shown}: {error.strerror}. "
                "The same command resumes from the last checkpoint"
            ) from None
