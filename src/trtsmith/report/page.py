"""`--report`: one HTML file that needs no network, and runs no script."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from trtsmith import __version__
from trtsmith.core.files import writing
from trtsmith.core.shapes import spell
from trtsmith.core.units import axes_in_words, size_in_words
from trtsmith.formats.options.precisions import mix_in_words
from trtsmith.formats.records import Steps
from trtsmith.report.charts import line_chart
from trtsmith.report.layers import NodeError, layer_plot
from trtsmith.report.pictures import boxes_side_by_side, triptychs
from trtsmith.report.size.accounting import Size
from trtsmith.runtime.cuda import find_gpu
from trtsmith.runtime.machine.survey import MODULES, installed_packages
from trtsmith.verification.results import Verification

_PACKAGES = (*(pip.split()[0] for _, pip in MODULES.values()), "onnxruntime", "onnxruntime-gpu")


@dataclass(frozen=True)
class CheckedModel:
    name: str
    verification: Verification
    along_layers: Sequence[NodeError] = ()  # In the graph's order.
    divergence: Any = None
    notes: tuple[str, ...] = ()
    steps: Steps | None = None


@dataclass(frozen=True)
class Page:
    """The jobs' results. The page has a section for each that is given."""

    title: str
    checked: Sequence[CheckedModel] = ()
    built: Any = None
    timed: Any = None
    facts: Any = None
    size: Size | None = None


def write_page(path: Path, page: Page) -> None:
    render(path, "page.html", machine=_machine(), **vars(page))


def render(path: Path, template: str, **values: Any) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("trtsmith.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(size=size_in_words, axes=axes_in_words, ranges=spell, series=_series)
    templates.globals.update(line_chart=line_chart, triptychs=triptychs, enumerate=enumerate)
    templates.globals.update(mix_in_words=mix_in_words)
    templates.globals.update(layer_plot=layer_plot, boxes_side_by_side=boxes_side_by_side)
    html = templates.get_template(template).render(values)
    with writing(path):
        path.write_text(html, "utf-8", "backslashreplace")


def _series(rows: Sequence[Any], throughput: bool) -> dict[str, list[tuple[int, float]]]:
    series: dict[str, list[tuple[int, float]]] = {}
    for row in rows:
        value = row.samples_per_second if throughput else row.host.median_ms
        series.setdefault(row.model, []).append((row.batch, value))
    return series


def _machine() -> dict[str, str]:
    gpu, packages = find_gpu(), installed_packages()
    return {
        "trtsmith": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "GPU": f"{gpu.name} ({gpu.target})" if gpu else "none",
        **{name: packages[name] for name in _PACKAGES if name in packages},
    }
