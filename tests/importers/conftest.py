import pytest

import fast_trainer as ft
from tests.importers.schema_files import SchemaImporter


class Importer:
    """Writes tables given as text or bytes, and imports them."""

    def __init__(self, cli, folder):
        self._cli, self.folder = cli, folder

    def arguments(self, edges, *flags, **files):
        arguments = []
        for name, content in {"edges": edges, **files}.items():
            path = self.folder / f"{name}.csv"
            if isinstance(content, str | bytes):
                path.write_bytes(content.encode() if isinstance(content, str) else content)
            else:
                path = content
            arguments += [path] if name == "edges" else [f"--{name}", path]
        return ["import", *arguments, *flags, "--out", self.folder / "out", "--overwrite"]

    def __call__(self, edges, *flags, **files):
        self.printed = self._cli(*self.arguments(edges, *flags, **files))
        return ft.Dataset.open(self.folder / "out")

    def refuses(self, edges, *flags, **files):
        message = self._cli.refuses(*self.arguments(edges, *flags, **files))
        assert not list(self.folder.glob(".*"))
        return message


@pytest.fixture
def importer(cli, tmp_path):
    return Importer(cli, tmp_path)


@pytest.fixture
def schema(cli, tmp_path):
    return SchemaImporter(cli, tmp_path)
