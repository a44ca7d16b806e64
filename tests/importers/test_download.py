import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import fast_trainer as ft
from fast_trainer.importers import _download
from tests.importers.ogb_folders import write_ogb_folder


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, asked = self.server, self.headers["Range"]
        server.ranges.append(asked)
        if self.path != "/arxiv.zip":
            return self.send_error(404)
        resumes = asked and server.takes_ranges and self.headers["If-Range"] in (None, server.etag)
        start, size = int(asked[6:-1]) if resumes else 0, len(server.content)
        if start >= size:
            self.send_response(416)
            self.send_header("Content-Range", f"bytes */{size}")
            return self.end_headers()
        self.send_response(206 if resumes else 200)
        self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        self.send_header("Content-Length", str(size - start))
        self.send_header("ETag", server.etag)
        self.end_headers()
        self.wfile.write(server.content[start : server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(_download, "_PAUSE_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_ogb_folder(tmp_path / "served" / "arxiv")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content = Path(shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "served")).read_bytes()
        server.ranges, server.cuts, server.takes_ranges, server.etag = [], [], True, '"first"'
        mirror = f"http://127.0.0.1:{server.server_port}"
        server.options = [
            "--mirror",
            mirror,
            "--root",
            tmp_path / "root",
            "--out",
            tmp_path / "d",
            "--overwrite",
        ]
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_a_dropped_connection_resumes_and_a_second_import_stays_offline(cli, server, tmp_path):
    server.cuts = [100, 300]
    for _ in range(2):
        cli("import", "ogb:ogbn-arxiv", *server.options)
    assert server.ranges == [None, "bytes=100-", "bytes=300-"]
    assert ft.Dataset.open(tmp_path / "d").num_edges == 3


@pytest.mark.parametrize("change", [{}, {"takes_ranges": False}, {"etag": '"second"'}])
def test_the_next_command_finishes_a_failed_download(cli, server, tmp_path, change):
    good = server.content
    server.content, server.cuts = (bytes(len(good)) if change else good), [100] * 4
    assert "again to resume" in cli.refuses("import", "ogb:ogbn-arxiv", *server.options)
    vars(server).update(change, content=good)
    cli("import", "ogb:ogbn-arxiv", *server.options)
    assert server.ranges[-1] == "bytes=100-"
    assert (tmp_path / "root" / "arxiv.zip").read_bytes() == good


def test_a_download_that_was_complete_but_not_renamed_is_kept(cli, server, tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / "arxiv.zip.part").write_bytes(server.content)
    cli("import", "ogb:ogbn-arxiv", *server.options)
    assert len(server.ranges) == 1


def test_failures_name_their_cause(cli, server):
    assert "404" in cli.refuses("import", "ogb:ogbn-products", *server.options)
    assert "ogbn-arxiv" in cli.refuses("import", "ogb:ogbn-unknown", *server.options)
    server.content = b"<html>Please log in</html>"
    assert "arxiv.zip is damaged" in cli.refuses("import", "ogb:ogbn-arxiv", *server.options)
