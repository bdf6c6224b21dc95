import pytest

from ovd_manifests.store import Store
from ovd_pipeline.reports.shards import shards_page
from tests.browser import open_page
from tests.pipeline.helpers import coco, run, write, write_coco

HOSTILE = '<img src=x onerror="document.title=1">{{ 7*7 }}</script>'


@pytest.fixture(scope="module")
def page(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    dataset = write_coco(folder / "set", coco(4, names=("cup", HOSTILE, "table")))
    write(folder / "set" / "3.jpg", b"")
    manifest = run(dataset, folder / "out", [*tiny, "novel_classes=[table]"])
    return write(folder / "report.html", shards_page(Store(folder / "out"), manifest))


def test_in_a_browser(page):
    with open_page(page) as tab:
        assert (tab.title(), tab.locator(".card:visible").count()) == ("out", 6)
        assert tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
        tab.fill("#search", "ONERROR")
        assert [title.startswith(HOSTILE) for title in tab.locator(".card:visible h3").all_inner_texts()] == [
            True
        ] * 2
        assert (tab.inner_text("#shown"), tab.locator(".hit").count()) == ("2", 32)
        assert tab.locator("tr", has_text="empty image").inner_text().split("\t")[1:] == ["1", "2"]
        assert "Novel classes mentioned" in tab.inner_text("body")


def test_shards_without_captions(tiny, tmp_path):
    manifest = run(write_coco(tmp_path / "set"), tmp_path / "out", tiny, with_captions=False)
    assert "These shards have no captions" in shards_page(Store(tmp_path / "out"), manifest)
