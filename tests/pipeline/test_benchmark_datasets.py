"""Visual Genome, LVIS and OV-COCO, and what must not leak from them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovd_manifests.errors import UserError
from ovd_pipeline.datasets.formats.visual_genome import read_visual_genome
from ovd_pipeline.datasets.plan import make_plan
from ovd_pipeline.datasets.rare_names import NameFilter, read_lvis_validation
from tests.pipeline.helpers import boxes, image_bytes, picture, read, reasons, spec_of, write

RARE = [
    "chime",
    "gong",
    "corkboard",
    "wolf",
    "ping-pong_ball",
    "octopus_(animal)",
    "eel",
    "shears",
    "pan_(metal)",
]
BASE = ["frying_pan", "wheel", "ball", "board"]
FILTER = NameFilter(RARE, BASE)


def lvis(images=(), annotations=()):
    groups = [(["chime", "gong"], "r"), (["bow_(decorative_ribbons)"], "f"), (["cup"], "c")]
    categories = [
        {"id": n, "name": s[0], "synonyms": s, "frequency": f} for n, (s, f) in enumerate(groups, 1)
    ]
    return {"images": list(images), "annotations": list(annotations), "categories": categories}


@pytest.fixture
def data(tmp_path):
    names = [[" Red  Cup "], ["bell", "Gongs"], ["wind chime"], [""], ["unicorn"], ["mug"]]
    objects = [
        {"object_id": n, "names": each, "x": 10 * (n % 5), "y": 0, "w": 9, "h": 9, "merged_object_ids": [70]}
        for n, each in enumerate(names)
    ]
    write(tmp_path / "vg/objects.json", [{"image_id": n, "objects": objects} for n in (1, 2)])
    sizes = {"width": 64, "height": 48}
    write(
        tmp_path / "vg/image_data.json",
        [{"image_id": n, "coco_id": c, **sizes} for n, c in ((1, None), (2, 139))],
    )
    write(tmp_path / "vg/VG_100K_2/1.jpg", image_bytes(picture()))
    write(tmp_path / "vg/VG_100K/2.jpg", image_bytes(picture()))
    write(tmp_path / "lvis/lvis_v1_val.json", lvis([{"id": 139}]))
    return tmp_path


def test_vg_dedup_removes_validation_images_rare_names_and_the_users_list(data):
    listed = write(data / "more.txt", "\ufeffUnicorns\r\n\r\n")
    records, skips = read("vg_dedup", f"exclude_names_file={listed}", data=data)
    assert [(record.id, [item.names for item in record.objects]) for record in records] == [
        ("1", [["red cup", "mug"]])
    ]
    found = reasons(skips)
    assert [found["1", str(n)] for n in range(1, 6)] == [
        "LVIS-rare name",
        "LVIS-rare name",
        "blank name",
        "excluded name",
        "duplicate box",
    ]
    assert {reason for (image, _), reason in found.items() if image == "2"} == {"LVIS validation image"}
    assert [c.name for c in make_plan(spec_of("vg_dedup", data=data), True).classes] == [
        "red cup",
        "mug",
        "unicorn",
    ]
    assert len(boxes(read("vg_all", data=data)[0])) == 8


def test_vg_dedup_refuses_to_guess(data):
    write(data / "vg/image_data.json", [{"id": 1}, {"id": 2}])
    with pytest.raises(UserError, match="no coco_id"):
        read("vg_dedup", data=data)
    write(data / "vg/image_data.json", [{"id": 1, "coco_id": None}])
    write(data / "lvis/lvis_v1_val.json", {"images": [{"id": 1}], "categories": [{"id": 1, "name": "cat"}]})
    with pytest.raises(UserError, match="not LVIS's validation file"):
        read("vg_dedup", data=data)
    (data / "lvis/lvis_v1_val.json").unlink()
    with pytest.raises(
        UserError, match=r"(?s)lvis_v1_val\.json +\(missing\).*https://.*lvis_v1_val\.json\.zip"
    ):
        read("vg_dedup", data=data)


@pytest.mark.parametrize(
    "name",
    [
        *("Cork-Board", "cork boards", "wolves", "pingpong balls", "octopi", "octopuses", "shear", "pan"),
        *(
            "wind chime",
            "windchimes",
            "big gray wolf",
            "chime on the porch",
            "pack of wolves",
            "gong 2",
            "góng",
            *("wolf head", "chime is hanging", "wolf2", "chimepipe", "red pan handle", "gonged"),
        ),
    ],
)
def test_leaks(name):
    assert FILTER.matches(name)


@pytest.mark.parametrize(
    "name", ["frying pan", "frying pans", "wheel", "steel", "ball", "red frying pan", "cork", ""]
)
def test_innocent_names(name):
    assert not FILTER.matches(name)


@given(
    st.sampled_from(["chime", "cork board", "ping pong ball"]),
    st.sampled_from(["", "the ", "very old "]),
    st.sampled_from(["", " ", "-", "_", "  "]),
    st.sampled_from(["", "s", "s.", "'s", " on a wall"]),
    st.sampled_from([str.lower, str.upper, str.title]),
)
def test_no_spelling_gets_through(name, before, gap, after, case):
    assert FILTER.matches(case(before + name.replace(" ", gap) + after))


def test_matching_heads_lets_a_modifier_pass():
    heads = NameFilter(RARE, BASE, match="head")
    assert [heads.matches(name) for name in ("gray wolf", "windchime", "wolf spider")] == [True, True, False]


def test_every_real_rare_synonym_is_caught(shared_data):
    _, rare, base = read_lvis_validation(str(shared_data / "lvis/lvis_v1_val.json"))
    names = NameFilter(rare, base)
    assert all(names.matches(name) and names.matches(f"blue {name.partition('_(')[0]}") for name in rare)
    assert sum(map(names.matches, base)) < 0.01 * len(base)


def test_real_vg_loses_its_corkboards(shared_data):
    _, skips = read("vg_dedup", data=shared_data)
    assert {"corkboard", "cork-board"} <= {skip.name for skip in skips if skip.reason == "LVIS-rare name"}


@pytest.mark.parametrize("version", ["v1.0", "v1.2", "v1.4"])
def test_each_real_vg_version(shared_data, tmp_path, version):
    raw = json.loads((shared_data / "vg/annotations_only" / version / "objects.json").read_bytes())
    write(tmp_path / "image_data.json", [{"id": record.get("image_id", record.get("id"))} for record in raw])
    images = read_visual_genome(str(write(tmp_path / "objects.json", raw)), needs_coco_ids=False).images
    assert [(item.id, item.names, item.bbox) for image in images for item in image.objects] == [
        (str(o.get("object_id", o.get("id"))), o["names"], (o["x"], o["y"], o["w"], o["h"]))
        for record in raw
        for o in record["objects"]
    ]


def test_lvis_base_loses_rare_boxes_and_validation_keeps_everything(tmp_path):
    polygon = [[1.0, 1.0, 9.0, 1.0, 9.0, 9.0]]
    image = {
        "id": 5,
        "coco_url": "http://images.cocodataset.org/train2017/000000000005.jpg",
        "neg_category_ids": [3],
        "not_exhaustive_category_ids": [2],
    }
    common = {"image_id": 5, "bbox": [1, 1, 8, 8], "area": 32, "segmentation": polygon}
    content = lvis([image], [{"id": n, "category_id": n, **common} for n in (1, 2)])
    write(tmp_path / "coco/train2017/000000000005.jpg", image_bytes(picture()))
    for split in ("train", "val"):
        write(tmp_path / f"lvis/lvis_v1_{split}.json", content)
    records, skips = read("lvis_base", data=tmp_path)
    assert boxes(records) == [("bow (decorative ribbons)", (1, 1, 8, 8))]
    assert reasons(skips) == {("5", "1"): "novel class"}
    (record,), _ = read("lvis_val", data=tmp_path, with_captions=False)
    assert (record.coco_id, record.negative_classes, record.not_exhaustive_classes) == ("5", [2], [1])
    assert [(item.area, item.segmentation) for item in record.objects] == [(32, polygon)] * 2


@pytest.mark.parametrize(
    ("dataset", "split", "listed"), [("ov_coco", "train2017", "seen"), ("ov_coco_val", "val2017", "65")]
)
def test_ov_coco_matches_the_published_split(shared_data, dataset, split, listed):
    names = json.loads((shared_data / f"concepts/mscoco_{listed}_classes.json").read_bytes())
    novel = json.loads((shared_data / "concepts/mscoco_unseen_classes.json").read_bytes())
    file = json.loads((shared_data / f"coco/annotations/instances_{split}.json").read_bytes())
    ids = {category["id"] for category in file["categories"] if category["name"] in names}
    plan = make_plan(spec_of(dataset, data=shared_data), with_captions=False)
    records = [plan.image(number).record for number in range(len(plan.files))]
    assert {item.id for record in records for item in record.objects} == {
        str(item["id"]) for item in file["annotations"] if item["category_id"] in ids
    }
    assert all(record.objects for record in records)
    assert (len(plan.classes), {c.name for c in plan.classes if c.novel}) == (65, set(novel))
