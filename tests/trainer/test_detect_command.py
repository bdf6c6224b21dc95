"""`detect` on folders, URLs and video: skipping, rerunning and resuming."""

import json
import shutil
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from ovd_manifests.store import Store
from ovd_trainer.inference import search
from tests.trainer.samples import paint, random_records

RECORDS = random_records(5, captions=0, seed=1)  # what `trained` has memorised
COUNTS = [len(each.objects) for each in RECORDS]


@pytest.fixture
def photos(command):
    for number, record in enumerate(RECORDS):
        Store("photos").write(f"day {number // 3}/{number}.png", paint(record))
    return Path("photos")


@pytest.fixture
def asked(monkeypatch):
    """The images that the model has been given."""
    sizes = []
    find = search.find

    def counting(model, images, originals, *others, **options):
        sizes.extend(originals)
        return find(model, images, originals, *others, **options)

    monkeypatch.setattr(search, "find", counting)
    return sizes


def listing(folder="out/detect"):
    return json.loads(Store(folder).read("detections.json"))


def counts(folder="out/detect"):
    return [len(row["detections"]) for row in listing(folder)]


def visible(folder="out/detect"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_a_folder_with_unreadable_files(command, trained, photos, capsys):
    (photos / "day 0/empty.jpg").touch()
    (photos / "day 1/cut.png").write_bytes(paint(RECORDS[0])[:200])
    (photos / "day 1/clip.mp4").write_text("not a video")
    (photos / "notes.txt").touch()
    assert command("detect", trained, photos) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out) == listing() and counts() == COUNTS
    assert json.loads(Path("out/detect/skipped.json").read_text()) == [
        {"image": "photos/day 0/empty.jpg", "reason": "empty image"},
        {"image": "photos/day 1/clip.mp4", "reason": "unreadable video"},
        {"image": "photos/day 1/cut.png", "reason": "truncated image"},
    ]
    for words in (f"Found {sum(COUNTS)} objects in 5 images", "Skipped 3 files", "Passed over 1 file"):
        assert words in printed.err


def test_a_terminal_gets_only_the_summary(command, trained, photos, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert command("detect", trained, photos) == 0
    assert not capsys.readouterr().out


def test_mistakes_leave_the_earlier_output_whole(command, trained, tiny_owl, photos):
    assert command("detect", trained, photos) == 0
    before = visible()
    Path("bad.jpg").write_text("text")
    Path("nothing").mkdir()
    assert "bad.jpg: unreadable image" in command("detect", trained, "bad.jpg")
    assert "nothing holds no images" in command("detect", trained, "nothing")
    assert "typo does not exist" in command("detect", trained, "typo")
    assert "say what to find" in command("detect", tiny_owl, photos)
    assert "would be replaced" in command("detect", trained, listing()[0]["picture"])
    assert visible() == before


def test_a_rerun_does_only_what_changed_and_leaves_nothing_stale(command, trained, photos, asked):
    assert command("detect", trained, photos) == 0
    (photos / "day 0/0.png").write_bytes(paint(RECORDS[4]))
    (photos / "day 0/1.png").unlink()
    Path(listing()[2]["picture"]).unlink()
    asked.clear()
    assert command("detect", trained, photos) == 0
    assert len(asked) == 1 and counts() == [0, *COUNTS[2:]]
    rerun = visible()
    shutil.rmtree("out")
    assert command("detect", trained, photos) == 0
    assert rerun.keys() == visible().keys()
    assert all(rerun[name] == data for name, data in visible().items() if name.endswith("jpg"))
    assert command("detect", trained, photos, "--threshold", 1, "--no-pictures") == 0
    assert counts() == [0] * 4 and list(visible()) == ["detections.json"]


def test_an_interrupted_run_continues(command, trained, photos, asked, monkeypatch):
    for number in range(15):
        shutil.copy(photos / "day 0/0.png", photos / f"more{number:02d}.png")
    assert command("detect", trained, photos, "--threshold", 1) == 0
    find = search.find

    def interrupted(*given, **options):
        if len(asked) >= 12:
            raise KeyboardInterrupt
        return find(*given, **options)

    asked.clear()
    with monkeypatch.context() as patch:
        patch.setattr(search, "find", interrupted)
        assert command("detect", trained, photos) != 0
    assert "detections.json" not in visible() and 0 < len(visible()) <= 12
    asked.clear()
    assert command("detect", trained, photos) == 0
    assert len(asked) <= 12 and counts() == COUNTS + COUNTS[:1] * 15 and len(visible()) == 21


def test_an_output_inside_the_folder_is_not_searched(command, trained, photos):
    for form in ("json", "coco", "coco", "json"):
        assert command("detect", trained, photos, "--out", f"photos/{form}", "--format", form) == 0
        assert counts(f"photos/{form}") == COUNTS


def test_odd_names_get_pictures_of_their_own(command, trained):
    names = ["a.png", "A.jpg", "b/c.png", "b-c.png", "x" * 250 + ".png", "[1] *?.png", "caf\udce9.png"]
    for name in names:
        Store("odd").write(name, paint(RECORDS[0]))
    assert command("detect", trained, "odd") == 0
    assert len({row["picture"].casefold() for row in listing()}) == len(names) == len(visible()) - 1


def test_a_folder_on_a_web_server_and_its_password(command, trained, photos, web_server, capsys):
    url = web_server(photos)
    assert command("detect", trained, f"{url}/", "--out", "all") == 0
    assert command("detect", trained, f"{url}/day%200/0.png?sig=SECRET", "--out", "one") == 0
    assert counts("all") == COUNTS and counts("one") == COUNTS[:1]
    written = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert b"SECRET" not in written and "SECRET" not in "".join(capsys.readouterr())


def test_from_and_to_object_storage(command, trained, bucket, asked):
    for number, record in enumerate(RECORDS[:2]):
        Store(bucket).write(f"photos/{number}.png", paint(record))
    for _ in range(2):
        assert command("detect", trained, f"{bucket}/photos", "--out", f"{bucket}/run[1]") == 0
    assert counts(f"{bucket}/run[1]") == COUNTS[:2] and len(asked) == 2


def write_clip(path, frames, turn=0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", 5, {"crf": "0"})
        stream.codec_context.width, stream.codec_context.height = frames[0].size
        stream.codec_context.pix_fmt = "rgb24"
        if turn:
            stream.set_display_rotation(turn)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


@pytest.mark.parametrize("name", ["clip.mp4", "phone.mov", "clip.mkv", "clip.gif"])
def test_each_frame_is_searched_and_drawn(command, trained, photos, name):
    order = [0, 2, 4, 2]
    frames = [Image.open(next(photos.rglob(f"{number}.png"))) for number in order]
    if name.endswith("gif"):
        frames[0].save(name, save_all=True, append_images=frames[1:], duration=200)
    elif name.startswith("phone"):
        write_clip(name, [each.rotate(90, expand=True) for each in frames], turn=-90)
    else:
        write_clip(name, frames)
    assert command("detect", trained, name) == 0
    assert counts() == [COUNTS[number] for number in order]
    assert [(row["frame"], row["time"]) for row in listing()] == [(0, 0), (1, 0.2), (2, 0.4), (3, 0.6)]
    with av.open(listing()[0]["picture"]) as container:
        drawn = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
    assert [time for time, _ in drawn] == pytest.approx([0, 0.2, 0.4, 0.6])
    changes = [
        np.abs(pixels - np.array(each, int)).mean() for (_, pixels), each in zip(drawn, frames, strict=True)
    ]
    assert changes[2] < min(changes[0], changes[1]) < 40
    assert command("detect", trained, name, "--every", 2) == 0
    assert [row["frame"] for row in listing()] == [0, 2]


def test_without_pyav_a_video_is_skipped_with_advice(command, trained, photos, monkeypatch):
    write_clip(photos / "clip.mp4", [Image.new("RGB", (32, 32))])
    monkeypatch.setitem(sys.modules, "av", None)
    assert command("detect", trained, photos) == 0
    assert counts() == COUNTS and "pip install av" in Path("out/detect/skipped.json").read_text()
