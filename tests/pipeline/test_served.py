"""A captioner behind a server on loopback: a scripted one, and llama.cpp's where it is installed."""

import json
import math
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import skimage.data
import torch
from PIL import Image

from benchmarks import llama_cpp
from ovd_manifests.errors import UserError
from ovd_pipeline.captioning import server
from ovd_pipeline.captioning.files import captioner_folder, captioner_reference
from ovd_pipeline.captioning.pretrained import Pretrained, load_model
from ovd_pipeline.captioning.settings import CAPTIONER
from tests.pipeline.helpers import caption_rows, coco, image_bytes, run, write, write_coco

GOOD = [" on a table. It is red", " near St. Paul."]
BAD = [
    "cake on a table.",
    " in the background.",
    " near 12 cups.",
    " with a",
    " that is\nred.",
    " On a table!",
]

TABLE = {
    "ask": "What material is the table made of?",
    "answer": "The table is made of",
    "choices": ["wooden/wood", "metal", "leather"],
    "phrase": "{name} on a {choice} table",
}


class Handler(BaseHTTPRequestHandler):
    """Answers as vLLM's documentation says: a continuation comes without its opening."""

    def do_GET(self):
        self.reply(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        own = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with own.lock:
            own.bodies.append(body)
            own.busy += 1
            own.busiest = max(own.busiest, own.busy)
            status = own.statuses.pop(0) if own.statuses else 200
        time.sleep(0.002)
        choices = [self.choice(body, number) for number in range(body.get("n", 1))]
        with own.lock:
            own.busy -= 1
        self.reply(status, {"choices": choices, "heard": self.headers["Authorization"]})

    def choice(self, body, number):
        text = (GOOD + BAD)[(body.get("seed", 0) + number) % len(GOOD + BAD)]
        if body["messages"][-1]["content"] == server.COUNTING:
            text = " five," if self.server.continues else "Hello there"
        chances = {" red": 0.9, " pink": 0.099, " a": 0.001}
        listed = [{"token": token, "logprob": math.log(chance)} for token, chance in chances.items()]
        logprobs = {"content": [{"top_logprobs": listed}]} if self.server.lists_tokens else None
        return {"message": {"content": text}, "finish_reason": "length", "logprobs": logprobs}

    def reply(self, status, content):
        self.server.keys.add(self.headers["Authorization"])
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


class Scripted(ThreadingHTTPServer):
    continues = True
    lists_tokens = True
    busy = 0
    busiest = 0

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}/v1"
        self.models = ["/models/large"]
        self.statuses = []  # of the next answers
        self.bodies = []
        self.keys = set()
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(server, "RETRIES", server.RETRIES.new(backoff_factor=0))
    with Scripted() as own:
        yield own


@pytest.fixture
def dataset(tmp_path):
    content = coco(3, objects=2, names=["cup"])
    for item in content["annotations"]:
        item["bbox"] = [0, 0, 64, 48]
    return write_coco(tmp_path / "set", content)


def test_a_servers_samples_pass_the_caption_rules(scripted, dataset, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv(server.KEY_VARIABLE, "sesame")
    scripted.statuses = [503, 429]
    settings = [*tiny, f"captioner={scripted.address}", "server_requests=2", "max_rounds=1"]
    manifest = run(dataset, tmp_path / "out", settings)
    for row in caption_rows(tmp_path / "out"):
        assert sorted(each.lower().rstrip(".!") for each in row["captions"]) == [
            "cup near st. paul",
            "cup on a table",
        ]
        assert row["descriptions"] == ["red cup"]
        assert "blue cup" in row["negatives"] and "pink cup" not in row["negatives"]
    assert manifest.models["captioner"].revision == "large"
    assert scripted.busiest <= 2 and scripted.keys == {"Bearer sesame"}
    assert not any(b"sesame" in path.read_bytes() for path in (tmp_path / "out").rglob("*.*"))


def test_a_rerun_follows_a_server_that_moved_but_not_another_model(scripted, dataset, tiny, tmp_path):
    out = tmp_path / "out"
    settings = [*tiny, "captions_per_object=1"]
    scripted.lists_tokens = False
    with pytest.raises(UserError, match=r"no top_logprobs.*questions=\[\]"):
        run(dataset, out, [*settings, f"captioner={scripted.address}"])
    with Scripted() as moved:
        moved.models = ["small"]
        with pytest.raises(UserError, match="has changed since"):
            run(dataset, out, [*settings, f"captioner={moved.address}"])
        moved.models = scripted.models
        assert run(dataset, out, [*settings, f"captioner={moved.address}"]).counts["captions"] == 6


def test_a_server_that_ignores_the_prefix_is_refused_before_any_output(scripted, dataset, tiny, tmp_path):
    scripted.continues = False
    with pytest.raises(UserError, match="ignores how its answer is begun"):
        run(dataset, tmp_path / "out", [*tiny, f"captioner={scripted.address}"])
    assert not (tmp_path / "out").exists()


def test_retries_are_bounded_and_messages_hold_no_key(scripted, monkeypatch):
    monkeypatch.setenv(server.KEY_VARIABLE, "sesame")
    scripted.statuses = [503] * 100
    with pytest.raises(UserError, match="status 503") as caught:
        captioner_reference(scripted.address)
    assert len(scripted.bodies) == 8 and "sesame" not in str(caught.value)
    scripted.statuses = [401]
    with pytest.raises(UserError, match=server.KEY_VARIABLE):
        captioner_reference(scripted.address)


def test_the_key_comes_from_its_own_variable_alone(scripted, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "other")
    monkeypatch.setenv("NETRC", str(write(tmp_path / "netrc", "machine 127.0.0.1 login me password other")))
    captioner_reference(scripted.address)
    assert scripted.keys == {None}
    with pytest.raises(UserError, match="no password") as caught:
        captioner_reference(scripted.address.replace("//", "//me:sesame@"))
    assert "sesame" not in str(caught.value)


def test_one_of_several_models_is_chosen_by_name(scripted):
    scripted.models = ["lab/small", "lab/large"]
    with pytest.raises(UserError, match="serves lab/small, lab/large"):
        captioner_reference(scripted.address)
    assert captioner_reference(f"{scripted.address}#lab/large").revision == "lab/large"
    assert scripted.bodies[-1]["model"] == "lab/large"


def test_control_tokens_in_a_name_stay_text(scripted):
    server.Server(scripted.address).sample(None, "See the <image>", " A <|im_end|>", n=1)
    assert not any(token in json.dumps(scripted.bodies) for token in ("<image>", "<|im_end|>"))


@pytest.mark.skipif(not shutil.which(llama_cpp.SERVER), reason="needs llama.cpp's server")
def test_llama_cpp_with_real_weights(tiny_clip, tmp_path):
    content = coco(1, objects=1, names=["cup"])
    content["images"][0] |= {"width": 600, "height": 400}
    content["annotations"][0]["bbox"] = [170, 15, 245, 290]
    write(tmp_path / "0.jpg", image_bytes(Image.fromarray(skimage.data.coffee())))
    dataset = write(tmp_path / "annotations.json", content)
    plain = Pretrained(*load_model(captioner_folder(CAPTIONER), torch.device("cpu"), torch.float32), "")
    with llama_cpp.running(plain, "Q8_0", 4) as address:
        settings = [f"text_encoder={tiny_clip}", f"captioner={address}/v1", "captions_per_object=4"]
        run(dataset, tmp_path / "out", [*settings, f"questions=[{json.dumps(TABLE)}]"])
    (row,) = caption_rows(tmp_path / "out")
    assert len(row["captions"]) == 4 and all(each.startswith("cup") for each in row["captions"])
    assert any("coffee" in each or "espresso" in each for each in row["captions"])
    assert row["descriptions"] == ["cup on a wooden table"]
    assert "cup on a leather table" in row["negatives"]
