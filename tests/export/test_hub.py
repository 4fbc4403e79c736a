"""`areno export --push`, with the real client, against a stand-in for the hub on this machine."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

import areno
from tests import tiny
from tests.cli.shell import areno as shell

TOKEN = "hf_made_up"


class Hub(BaseHTTPRequestHandler):
    """It has room for one repository, me/model, and takes every file inside the commit."""

    def do_GET(self):
        self.reply(200, {"id": "me/model", "private": self.server.private, "siblings": self.siblings()})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, {"error": "Invalid credentials"})
        elif self.path == "/api/repos/create":
            exists, request = hub.private is not None, json.loads(body)
            hub.private = hub.private if exists else request.get("private", request.get("visibility") == "private")
            self.reply(409 if exists else 200, {"url": f"{constants.ENDPOINT}/me/model"})
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply(200, {"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]})
        elif self.path.startswith("/api/models/me/model/commit/") and not hub.is_full:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.reply(200, {"commitUrl": f"{constants.ENDPOINT}/me/model/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.reply(200 if self.path == "/api/validate-yaml" else 403, {"error": "Storage limit reached"})

    def siblings(self):
        return [{"rfilename": name} for name in [".gitattributes", *self.server.files]]

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.private, server.files, server.is_full = None, {}, False
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return areno.train(tiny.recipe(tmp_path_factory.mktemp("push"), train={"steps": 1}))


def test_the_hub_gets_the_export_in_private_and_never_a_second_one(hub, run, tmp_path):
    status, out, err = shell("export", run, "--to", tmp_path / "merged", "--push", "me/model")
    assert (status, out.split()[-1], hub.private) == (0, f"{constants.ENDPOINT}/me/model", True), err
    assert hub.files == {file.name: file.read_bytes() for file in (tmp_path / "merged").iterdir()}
    assert not any(str(run.parent).encode() in content for content in hub.files.values())

    status, _, err = shell("export", run, "--push", "me/model")
    assert status == 2 and "already holds files" in err


def test_a_model_becomes_public_only_when_asked(hub, run):
    hub.private = False
    assert "Add --public" in shell("export", run, "--push", "me/model").err
    hub.private = None
    status, _, err = shell("export", run, "--push", "me/model", "--public", "--format", "adapter")
    assert (status, hub.private) == (0, False)
    assert "adapter_model.safetensors" in hub.files
    assert "a path on this machine" in err


@pytest.mark.parametrize(
    ("token", "name", "cause"),
    [("", "me/model", "hf auth login"), ("hf_old", "me/model", "401"), (TOKEN, "a/b/c", "a/b/c")],
)
def test_a_wrong_token_or_name_is_refused_before_the_export(hub, run, tmp_path, monkeypatch, token, name, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    status, _, err = shell("export", run, "--to", tmp_path / "merged", "--push", name)
    assert (status, (tmp_path / "merged").exists()) == (2, False)
    assert cause in err


def test_a_failed_upload_keeps_the_folder(hub, run, tmp_path):
    hub.is_full = True
    status, _, err = shell("export", run, "--to", tmp_path / "merged", "--push", "me/model")
    assert (status, (tmp_path / "merged/model.safetensors").exists()) == (1, True)
    assert "Storage limit reached" in err
