"""Execute the named notebooks, or all, and store their outputs: `python notebooks/run.py`."""

import base64
import io
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def execute_notebook(notebook: nbformat.NotebookNode, directory: str | Path) -> None:
    """Run all cells in a new kernel, with `directory` as its working directory."""
    client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
    client.execute(cwd=str(directory))


def _compress_image(data: dict[str, str], is_photograph: bool) -> None:
    """Encode a plot as a palette PNG and a photograph as JPEG, at about a third of the size."""
    image = Image.open(io.BytesIO(base64.b64decode(data.pop("image/png")))).convert("RGB")
    buffer = io.BytesIO()
    if is_photograph:
        image.save(buffer, "JPEG", quality=92, subsampling=0)
    else:
        image.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(buffer, "PNG", optimize=True)
    mime_type = "image/jpeg" if is_photograph else "image/png"
    data[mime_type] = base64.b64encode(buffer.getvalue()).decode()


def refresh_outputs(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as directory:
        execute_notebook(notebook, directory)
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if "image/png" in output.get("data", {}):
                _compress_image(output.data, "photograph" in cell.metadata.get("tags", []))
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:] or NOTEBOOKS:
        refresh_outputs(Path(name))
