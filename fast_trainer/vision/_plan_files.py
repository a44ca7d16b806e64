from pathlib import Path

from fast_trainer.vision._deeppool import is_deeppool, plan_from_deeppool
from fast_trainer.vision._documents import Entry, read_json
from fast_trainer.vision._plan import Plan, plan_from


def open_plan(path: Path) -> Plan:
    """Reads our own plan file or DeepPool's, which is one rank's object, a list of them, or a folder of such files."""
    if path.is_dir():
        files = sorted(file for file in path.glob("*.[jJ][sS][oO][nN]") if not file.name.startswith("."))
        return plan_from_deeppool([Entry(read_json(file), str(file)) for file in files], path)
    document = read_json(path)
    if not is_deeppool(document):
        return plan_from(document, path)
    if isinstance(document, dict):
        return plan_from_deeppool([Entry(document, str(path))], path)
    return plan_from_deeppool([Entry(content, f"{path}, entry {k}") for k, content in enumerate(document, 1)], path)
