"""Renders plots and tables as one self-contained HTML file."""

import base64
import io
from collections.abc import Mapping, Sequence
from importlib.resources import files

import jinja2
from matplotlib.figure import Figure

from detector.table_formatter import Table


def render_html_page(
    title: str,
    conclusion: str,
    summary: str,
    plots: Mapping[str, Figure],
    tables: Sequence[Table],
    signers: Sequence[str] = (),
) -> str:
    source = files("detector.offline").joinpath("report.html").read_text(encoding="utf-8")
    plot_urls = {caption: _encode_data_url(figure) for caption, figure in plots.items()}
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    return template.render(
        title=title, conclusion=conclusion, summary=summary, plots=plot_urls, tables=tables, signers=signers
    )


def create_figure() -> Figure:
    return Figure((5, 3.8), layout="constrained")


def _encode_data_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
