"""What a checkpoint knows beyond its weights: its classes, which exclude each other, and their thresholds."""

import msgspec

DEFAULT_OVERLAP = 0.7


class ClassSet(msgspec.Struct):
    """The classes that had boxes in one run's shards. Any two exclude each other, but for `sharing`."""

    names: list[str]
    labels: list[str]  # as the dataset spells them
    sharing: list[tuple[int, int]] = []  # pairs of rows whose boxes often lie on the same object


class Calibration(msgspec.Struct):
    class_sets: list[ClassSet] = []  # this run's last, after those of the runs that it was started from
    # The rest is chosen on the validation shards.
    thresholds: dict[str, float] = {}  # by class name
    free_text_threshold: float | None = None  # if those shards had many untrained classes
    overlap: float = DEFAULT_OVERLAP  # the IoU from which two boxes count as one object

    def with_classes(self, learnt: ClassSet) -> "Calibration":
        """For a further run. The thresholds of the classes that it learns again no longer hold."""
        again = set(learnt.names)
        kept = {name: value for name, value in self.thresholds.items() if name not in again}
        return Calibration([*self.class_sets, learnt], kept, overlap=self.overlap)

    def labels(self) -> dict[str, str]:
        """Each class's name and label, in the order in which they were learnt."""
        pairs = (zip(each.names, each.labels, strict=True) for each in self.class_sets)
        return {name: label for each in pairs for name, label in each}
