"""gdown and huggingface_hub themselves, against a server on loopback that answers as Drive and the hub do."""

import hashlib
import re
import shutil
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from checkpoint_writers import (
    assert_same_weights,
    lerobot_config,
    lerobot_statistics,
    lerobot_weights,
    network,
    notebook_weights,
    write_lerobot,
)
from dit_writer import TASK, TOKENS, Dit

from dpa_ros.checkpoint import load_checkpoint, load_model
from dpa_ros.checkpoint.download import DRIVE_FILES
from dpa_ros.checkpoint.native import save_native
from dpa_ros.cli.main import main
from dpa_ros.config.config_file import read_config
from dpa_ros.errors import InputError
from dpa_ros.spec import UnetSpec

# Large enough for several of gdown's chunks.
NOTEBOOK = network({"obs": 5}, unet=UnetSpec((32, 96), time_size=16))
LEROBOT = network({"observation.state": 2, "observation.environment_state": 16})
FILE_NAME, DRIVE_ID = DRIVE_FILES["pusht-notebook"]
COMMIT, OTHER_COMMIT, HUB_ID = "a" * 40, "b" * 40, "lerobot/diffusion_pusht"
HTML = {"Content-Type": "text/html"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.command, self.path, self.headers))
        status, headers, body = server.answer(self.path)
        if self.command == "GET" and (wanted := re.match(r"bytes=(\d+)-", self.headers.get("Range", ""))):
            start = int(wanted[1])
            headers = headers | {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"}
            status, body = 206, body[start:]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(server.deliver(body))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    def loopback_only(host, *arguments, resolve=socket.getaddrinfo, **options):
        assert host in ("127.0.0.1", "localhost")
        return resolve("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("DPA_CACHE", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.deliver = [], lambda body: body
        server.url, server.cache = f"http://127.0.0.1:{server.server_port}", tmp_path / "cache" / "downloads"
        server.handle_error = lambda *arguments: None  # clients hang up on purpose
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def resumed_from(server):
    return [int(headers["Range"][6:-1]) for _, _, headers in server.requests if "Range" in headers]


@pytest.fixture
def drive(server, tmp_path, monkeypatch):
    pytest.importorskip("gdown")
    from requests.adapters import HTTPAdapter

    def send(adapter, request, send=HTTPAdapter.send, **options):
        request.url = server.url + request.path_url
        return send(adapter, request, **options | {"proxies": {}})

    def answer(path):
        assert DRIVE_ID in path
        if path.startswith("/download"):
            return 200, {"Content-Disposition": f'attachment; filename="{FILE_NAME}"'}, server.content
        # Drive first warns that it cannot scan a large file.
        form = '<form id="download-form" action="https://drive.usercontent.google.com/download">'
        return 200, HTML, f'{form}<input type="hidden" name="id" value="{DRIVE_ID}"></form>'.encode()

    monkeypatch.setattr(HTTPAdapter, "send", send)
    torch.save(notebook_weights(NOTEBOOK), tmp_path / "published.ckpt")
    server.content, server.answer = (tmp_path / "published.ckpt").read_bytes(), answer
    return server


def test_drive_is_asked_once_and_shows_progress(drive, capsys):
    with ThreadPoolExecutor() as pool:
        for model in pool.map(load_model, ["pusht-notebook"] * 2):
            assert_same_weights(model, NOTEBOOK)
    assert "100%" in capsys.readouterr().err
    load_model("pusht-notebook")
    assert len(drive.requests) == 2


def test_a_broken_drive_download_resumes(drive):
    drive.deliver = lambda body: body[:1_200_000]
    with pytest.raises(InputError, match="try again to resume"):
        load_model("pusht-notebook")
    assert not (drive.cache / FILE_NAME).exists()
    drive.deliver = lambda body: body
    load_model("pusht-notebook")
    assert (drive.cache / FILE_NAME).read_bytes() == drive.content
    assert resumed_from(drive)[0] > 1_000_000


@pytest.mark.parametrize(
    "answer",
    [
        (200, HTML, b'<p class="uc-error-subcaption">Too many users have downloaded this file.</p>'),
        (404, HTML, b"<html>Not found</html>"),
        (200, {"Content-Disposition": 'attachment; filename="x"'}, b"<html>Sign in to this network</html>"),
    ],
)
def test_when_drive_refuses_the_message_says_where_to_get_and_put_the_file(answer, drive):
    drive.answer = lambda path: answer
    with pytest.raises(InputError) as failure:
        load_model("pusht-notebook")
    assert f"https://drive.google.com/uc?id={DRIVE_ID} and save it as {drive.cache / FILE_NAME}" in str(failure.value)
    assert not (drive.cache / FILE_NAME).exists()
    (drive.cache / FILE_NAME).write_bytes(drive.content)
    assert_same_weights(load_model("pusht-notebook"), NOTEBOOK)


@pytest.mark.parametrize(("source", "library"), [("pusht-notebook", "gdown"), (HUB_ID, "huggingface_hub")])
def test_a_missing_library_is_named(source, library, server, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=f"pip install {library}"):
        load_model(source)


def publish(folder, layout="current", model=LEROBOT):
    write_lerobot(folder, lerobot_config(model.spec), lerobot_weights(model), lerobot_statistics(model.spec), layout)


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    library = pytest.importorskip("huggingface_hub")
    from huggingface_hub import constants, file_download

    def answer(path):
        name = re.sub(r".*/(resolve/\w+|storage)/", "", path)
        commit = OTHER_COMMIT if "/v2/" in path or OTHER_COMMIT in path else COMMIT
        if not path.startswith((f"/{HUB_ID}/", "/storage/")):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if not re.match(f".*/(main|v2|{commit}|storage)/", path):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if not (server.folder / name).exists():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        body = (server.folder / name).read_bytes()
        if path.startswith("/storage/") or not name.endswith(".safetensors"):
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body
        headers = {"X-Linked-Etag": f'"{hashlib.sha256(body).hexdigest()}"', "X-Linked-Size": len(body)}
        elsewhere = f"http://localhost:{server.server_port}/storage/{name}"
        return 302, headers | {"X-Repo-Commit": commit, "Location": elsewhere}, b""

    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "shared cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "DOWNLOAD_CHUNK_SIZE": 10_000,
    }
    for name, value in settings.items():
        for module in (constants, file_download):  # older versions copy the constants
            monkeypatch.setattr(module, name, value, raising=False)
    monkeypatch.setenv("HF_TOKEN", "test-token")
    monkeypatch.setattr(file_download.time, "sleep", lambda seconds: None)
    server.folder, server.answer, server.library = tmp_path / "repository", answer, library
    publish(server.folder)
    return server


@pytest.mark.parametrize("layout", ["current", "old", "native"])
def test_the_hub_is_asked_once_for_what_inference_needs(layout, hub):
    hub.folder = hub.folder.with_name(layout)
    if layout == "native":
        save_native(LEROBOT, hub.folder)
    else:
        publish(hub.folder, layout)
    (hub.folder / "replay.mp4").write_bytes(b"video")
    assert_same_weights(load_model(HUB_ID), LEROBOT)
    assert not any("replay" in path for _, path, _ in hub.requests)
    assert all(("Authorization" in headers) != ("/storage/" in path) for _, path, headers in hub.requests)
    hub.requests.clear()
    assert_same_weights(load_model(HUB_ID), LEROBOT)
    assert not hub.requests


def test_an_early_checkpoint_brings_the_file_with_its_camera_order(hub):
    hub.folder = hub.folder.with_name("early")
    publish(hub.folder, "early")
    (hub.folder / "config.yaml").write_text("policy: {}")
    assert load_checkpoint(HUB_ID).weights_path.with_name("config.yaml").read_text() == "policy: {}"


def test_each_revision_has_its_own_copy_and_one_commit(hub):
    load_model(HUB_ID)
    other = network({"observation.state": 2, "observation.environment_state": 16}, seed=1)
    publish(hub.folder, model=other)
    hub.requests.clear()
    assert_same_weights(load_model(f"{HUB_ID}@v2"), other)
    assert {path.rpartition("/")[2] for _, path, _ in hub.requests if "/v2/" in path} == {"config.json"}
    assert_same_weights(load_model(HUB_ID), LEROBOT)


def test_after_a_broken_hub_download_the_next_run_fetches_only_the_unfinished_file(hub):
    whole = (hub.folder / "model.safetensors").read_bytes()
    hub.deliver = lambda body: body[:100_000] if body == whole else b"" if whole.endswith(body) else body
    with pytest.raises(InputError, match=r"did not deliver it .* try again"):
        load_model(HUB_ID)
    hub.deliver = lambda body: body
    hub.requests.clear()
    assert_same_weights(load_model(HUB_ID), LEROBOT)
    assert [path for method, path, _ in hub.requests if method == "GET"] == ["/storage/model.safetensors"]


def test_a_plain_folder_in_the_cache_is_used_as_it_is(hub):
    """Version 0.1.0 downloaded into it, and a failed download tells the user to fill it."""
    shutil.copytree(hub.folder, hub.cache / "lerobot--diffusion_pusht@v2")
    assert_same_weights(load_model(f"{HUB_ID}@v2"), LEROBOT)
    assert not hub.requests


def test_a_copied_cache_works_offline(hub, tmp_path, monkeypatch):
    load_model(HUB_ID)
    hub.cache.parent.rename(tmp_path / "robot")
    monkeypatch.setenv("DPA_CACHE", str(tmp_path / "robot"))
    hub.answer = lambda path: (503, {}, b"")
    assert_same_weights(load_model(HUB_ID), LEROBOT)


def test_what_lerobot_has_downloaded_is_used_if_it_is_whole(hub):
    for file in hub.folder.iterdir():
        hub.library.hf_hub_download(HUB_ID, file.name, cache_dir=hub.folder.with_name("shared cache"))
    hub.requests.clear()
    assert_same_weights(load_model(HUB_ID), LEROBOT)
    assert not hub.requests
    for pipeline in hub.folder.with_name("shared cache").rglob("policy_*.json"):
        pipeline.unlink()
    assert_same_weights(load_model(HUB_ID), LEROBOT)
    assert hub.requests


@pytest.mark.parametrize(
    ("source", "answer", "message"),
    [
        ("outputs/typo", None, "no path here.*no such repository"),
        (f"{HUB_ID}@v9", None, "no such revision"),
        (HUB_ID, (401, {"X-Error-Code": "GatedRepo"}, b""), "gated"),
        (HUB_ID, (404, {"X-Error-Code": "EntryNotFound"}, b""), "no whole checkpoint"),
        (HUB_ID, (200, HTML, b"<html>Sign in</html>"), "did not deliver it .*(firewall|proxy)"),
        (HUB_ID, (503, {}, b""), "put the files of .* in .*lerobot--diffusion_pusht"),
    ],
)
def test_the_hubs_refusals_are_explained(source, answer, message, hub):
    if answer:
        hub.answer = lambda path: answer
    with pytest.raises(InputError, match=message):
        load_model(source)


def test_another_kind_of_policy_is_refused_before_its_weights_are_fetched(hub):
    (hub.folder / "config.json").write_text('{"type": "smolvla"}')
    with pytest.raises(InputError, match="smolvla"):
        load_model(HUB_ID)
    assert not any("safetensors" in path for _, path, _ in hub.requests)


def test_what_is_plainly_a_path_never_goes_to_the_hub_and_the_scheme_always_does(hub, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lerobot").mkdir()
    for missing in (HUB_ID, "./runs/pick", "runs/pick/", "outputs/train/pick", "runs/pick.ckpt"):
        with pytest.raises(InputError, match=r"does not exist.*hf://"):
            load_model(missing)
    save_native(NOTEBOOK, tmp_path / HUB_ID)
    assert_same_weights(load_model(HUB_ID), NOTEBOOK)
    with pytest.raises(InputError, match="no hub id"):
        load_model("hf://../pick")
    assert not hub.requests and not caplog.text
    for _ in range(2):
        assert_same_weights(load_model(f"hf://{HUB_ID}"), LEROBOT)
    assert caplog.text.count(f"Downloading the checkpoint {HUB_ID}") == 1


def test_init_writes_the_scheme(hub, capsys):
    assert main(["init", HUB_ID, "-"]) == 0 and f'checkpoint: "hf://{HUB_ID}"' in capsys.readouterr().out


def test_clips_files_are_fetched_once_by_the_name_in_the_config(hub, tmp_path, caplog):
    written = Dit(tmp_path / "run", vision_encoder_name=HUB_ID, text_encoder_name=HUB_ID)
    hub.folder = written.clip
    (hub.folder / "tokenizer.json").write_text(load_model(Dit(tmp_path / "other").folder).text.tokenizer_text)
    assert load_model(written.folder).text.tokens(TASK) == TOKENS
    assert f"Downloading tokenizer.json of {HUB_ID}" in caplog.text
    hub.requests.clear()
    assert load_model(written.folder).text.tokens(TASK) == TOKENS and not hub.requests
    shutil.rmtree(hub.cache)
    hub.answer = lambda path: (503, {}, b"")
    with pytest.raises(InputError, match=r"did not deliver.*or put .* in .*pretrained_model/diffusion_pusht"):
        load_model(written.folder)


@pytest.mark.parametrize("layout", ["LeRobot", "native"])
def test_a_checkpoint_on_the_hub_brings_its_own_tokenizer(layout, hub, tmp_path):
    name = "openai/clip-vit-base-patch16"
    hub.folder = Dit(tmp_path / "run", width=64, vision_encoder_name=name, text_encoder_name=name).folder
    (hub.folder / "tokenizer").mkdir()
    (hub.folder / "tokenizer/tokenizer.json").write_text(load_model(Dit(tmp_path / "other").folder).text.tokenizer_text)
    if layout == "native":
        save_native(load_model(hub.folder), tmp_path / "native")
        hub.folder = tmp_path / "native"
    assert load_model(f"hf://{HUB_ID}").text.tokens(TASK) == TOKENS


def test_a_node_with_controllers_takes_the_hub_only_by_its_scheme(hub, tmp_path):
    pytest.importorskip("rclpy")
    from dpa_ros.ros.policy.node import load

    arm = {"rate": 10, "action_space": "joint_position", "joints": ["a", "b"], "accelerated": False}
    arm |= {"inputs.observation.state.joints": ["a", "b"], "inputs.observation.environment_state.topic": "world"}
    with pytest.raises(InputError, match=f"does not exist here.*write hf://{HUB_ID}"):
        load(arm | {"checkpoint": HUB_ID, "controllers.arm.topic": "arm"})
    (tmp_path / "lerobot").mkdir()
    (tmp_path / "robot.yaml").write_text(f"checkpoint: {HUB_ID}\nskills:\n  wipe:\n    checkpoint: hf://{HUB_ID}")
    beside = read_config(tmp_path / "robot.yaml")
    with pytest.raises(InputError, match="the path does not exist"):
        load(arm | {"checkpoint": beside["checkpoint"]})
    assert not hub.requests
    assert load(arm | {"checkpoint": beside["skills.wipe.checkpoint"], "controllers.arm.topic": "arm"})[1].spec.unet
    assert load(arm | {"checkpoint": HUB_ID})[1].spec.unet
